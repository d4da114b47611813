//! Which user is at the other end of a connection over loopback, as Linux tells it.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use socket2::{Domain, Protocol, Socket, Type};

const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;

struct Holder {
    user: u32,
    /// 0 once the socket is closed, and its user is then no longer known.
    inode: u64,
    state: u8,
}

/// Whether the socket at `peer` that is connected to `local` is this user's or root's.
/// It is an error if there is no file left with which to ask.
pub(super) fn is_owner(peer: SocketAddr, local: SocketAddr) -> io::Result<bool> {
    let [peer, local] =
        [peer, local].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
    // gVisor and kernels without `tcp_diag` have only the table, which is slow to read.
    let holder = match from_netlink(peer, local) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => return Err(error),
        found => found.ok().or_else(|| from_table(peer, local)),
    };
    let owners = [0, rustix::process::geteuid().as_raw()];
    Ok(holder
        .is_some_and(|it| it.inode != 0 && it.state != TCP_LISTEN && owners.contains(&it.user)))
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// See sock_diag(7): a `nlmsghdr` and an `inet_diag_req_v2` go out, and an `inet_diag_msg` comes back.
fn from_netlink(from: SocketAddr, to: SocketAddr) -> io::Result<Holder> {
    let mut request = [0; 72];
    let mut put = |at: usize, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
    let (is_request, tcp, any_state, any_cookie) = (1u16, 6, [0xff; 4], [0xff; 8]);
    put(0, &72u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &is_request.to_ne_bytes());
    put(16, &[i32::from(Domain::for_address(from)) as u8, tcp]);
    put(20, &any_state);
    put(24, &from.port().to_be_bytes());
    put(26, &to.port().to_be_bytes());
    put(28, &octets(from.ip()));
    put(44, &octets(to.ip()));
    put(64, &any_cookie);
    let protocol = Protocol::from(NETLINK_SOCK_DIAG);
    let mut kernel = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, Some(protocol))?;
    kernel.set_nonblocking(true)?;
    kernel.send(&request)?;

    let mut answer = [0; 1024];
    if kernel.read(&mut answer)? < 88 || answer[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let word = |at: usize| u32::from_ne_bytes(answer.as_chunks().0[at / 4]);
    Ok(Holder { user: word(80), inode: word(84).into(), state: answer[17] })
}

/// See proc_net(5). A client may reach an IPv4 address through an IPv6 socket.
fn from_table(from: SocketAddr, to: SocketAddr) -> Option<Holder> {
    let spelled = |address: IpAddr, port: u16| {
        let bytes = octets(address);
        let words =
            bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
        format!("{}:{port:04X}", String::from_iter(words))
    };
    ["tcp", "tcp6"].into_iter().find_map(|table| {
        let ends = [from, to].map(|end| match end.ip() {
            IpAddr::V4(address) if table == "tcp6" => {
                spelled(address.to_ipv6_mapped().into(), end.port())
            }
            address => spelled(address, end.port()),
        });
        let text = std::fs::read_to_string(format!("/proc/net/{table}")).ok()?;
        let mut rows = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let row = rows.find(|row| row.len() > 9 && row[1..3] == ends)?;
        let state = u8::from_str_radix(row[3], 16).ok()?;
        Some(Holder { user: row[7].parse().ok()?, inode: row[9].parse().ok()?, state })
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_socket_has_its_user_and_a_closed_one_has_none() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert!(is_owner(peer, local).unwrap());
        assert_eq!(from_table(peer, local).unwrap().user, rustix::process::geteuid().as_raw());
        drop(client);
        assert!(!is_owner(peer, local).unwrap());
    }
}
