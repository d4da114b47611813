//! What a cluster test stands on besides Rollcage: Redis, HTTP calls, and a network that breaks.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use serde_json::Value;

use crate::harness::*;

/// Below the range that the system hands out, so nothing takes it while its server restarts.
pub(crate) fn free_port() -> u16 {
    loop {
        let port = rand::random_range(10_000..30_000);
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

pub(crate) struct Redis {
    pub(crate) port: u16,
    arguments: Vec<String>,
    process: Option<Process>,
}

impl Redis {
    /// It acknowledges a write only once that is on disk.
    pub(crate) fn start(workspace: &Workspace, more: &[&str]) -> Self {
        let port = free_port();
        let own = format!(
            "--port {port} --bind 127.0.0.1 --appendonly yes --appendfsync always --appenddirname aof{port} --dbfilename {port}.rdb"
        );
        let arguments = own.split(' ').chain(more.iter().copied()).map(str::to_owned).collect();
        let mut redis = Self { port, arguments, process: None };
        redis.restart(workspace);
        redis
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    pub(crate) fn restart(&mut self, workspace: &Workspace) {
        self.kill();
        self.process
            .insert(workspace.launch(Command::new("redis-server").args(&self.arguments)))
            .says("eady to accept");
    }

    pub(crate) fn configure(&self, setting: &str, value: &str) {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::cmd("CONFIG").arg(&["SET", setting, value]).exec(&mut connection).unwrap();
    }
}

/// A role's HTTP port.
#[derive(Clone)]
pub(crate) struct Http(pub(crate) String);

impl Http {
    pub(crate) fn of(process: &mut Process) -> Self {
        Self(process.says("HTTP at "))
    }

    pub(crate) fn send(
        &self,
        method: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> (u16, String) {
        let mut request =
            ureq::http::Request::builder().method(method).uri(format!("{}{route}", self.0));
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let agent: ureq::Agent =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let reply = agent.run(request.body(body).unwrap()).unwrap();
        (reply.status().as_u16(), reply.into_body().read_to_string().unwrap())
    }

    pub(crate) fn call(&self, method: &str, route: &str, body: &Value) -> (u16, Value) {
        let (status, text) = self.send(method, route, &[], body.to_string().as_bytes());
        (status, serde_json::from_str(&text).unwrap_or(text.into()))
    }

    pub(crate) fn ok(&self, method: &str, route: &str, body: &Value) -> Value {
        let (status, reply) = self.call(method, route, body);
        assert_eq!(status, 200, "{route}: {reply}");
        reply
    }

    pub(crate) fn get(&self, route: &str) -> Value {
        self.ok("GET", route, &Value::Null)
    }
}

/// Forwards connections to a server of the test's own, and cuts them when it is told to.
pub(crate) struct Proxy {
    pub(crate) address: String,
    /// Counts the orders to cut requests, and to cut replies.
    orders: Arc<[AtomicU64; 2]>,
}

impl Proxy {
    pub(crate) fn to(target: String) -> Self {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), orders: Arc::default() };
        let orders = proxy.orders.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&target) else { continue };
                for (direction, (from, to)) in
                    [(&client, &server), (&server, &client)].into_iter().enumerate()
                {
                    let (from, to, orders) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), orders.clone());
                    thread::spawn(move || forward(from, to, &orders[direction]));
                }
            }
        });
        proxy
    }

    /// Every open connection ends halfway through its next request, or its next reply.
    pub(crate) fn cut(&self, replies: bool) {
        self.orders[usize::from(replies)].fetch_add(1, Ordering::SeqCst);
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, orders: &AtomicU64) {
    let (earlier, mut buffer) = (orders.load(Ordering::SeqCst), vec![0; 1 << 16]);
    to.set_nodelay(true).ok();
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let is_cut = orders.load(Ordering::SeqCst) != earlier;
        if to.write_all(&buffer[..if is_cut { length / 2 } else { length }]).is_err() || is_cut {
            break;
        }
    }
    for stream in [from, to] {
        stream.shutdown(Shutdown::Both).ok();
    }
}
