//! A stored result on its way to a trainer, with no work for each token.

use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, bytes, decode_key, skip_field};
use rollcage_proto::v1::StoredResult;

use crate::Error;

/// The numbers of `TicketResult.scored` and of `Scored.group`.
const SCORED: u32 = 6;
const GROUP: u32 = 1;

/// A message without one of its fields, and the message that was in that field.
fn take_field(mut message: &[u8], number: u32) -> Result<(Vec<u8>, Option<&[u8]>), DecodeError> {
    let mut others = Vec::new();
    let mut taken = None;
    while !message.is_empty() {
        let field = message;
        let (own_number, wire_type) = decode_key(&mut message)?;
        let mut value = message;
        skip_field(wire_type, own_number, &mut message, DecodeContext::default())?;
        if (own_number, wire_type) == (number, WireType::LengthDelimited) {
            let len = prost::decode_length_delimiter(&mut value)?;
            taken = Some(&value[..len]);
        } else {
            others.extend(&field[..field.len() - message.len()]);
        }
    }
    Ok((others, taken))
}

pub(crate) fn whole(encoded: Vec<u8>) -> Result<StoredResult, Error> {
    Ok(StoredResult { encoded, group_bytes: None })
}

/// Without its group.
pub(crate) fn outline(result: Vec<u8>) -> Result<StoredResult, Error> {
    let (mut encoded, scored) = take_field(&result, SCORED).map_err(Error::storage)?;
    let Some(scored) = scored else { return whole(encoded) };
    let (rest, group) = take_field(scored, GROUP).map_err(Error::storage)?;
    bytes::encode(SCORED, &rest, &mut encoded);
    Ok(StoredResult { encoded, group_bytes: group.map(|group| group.len() as u64) })
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use rollcage_proto::v1::{Report, Scored, ScoredDataGroup, TicketResult};

    use super::*;

    #[test]
    fn an_outline_has_all_but_the_group() {
        let group = ScoredDataGroup { prompt: vec![7; 300], ..Default::default() };
        let report = Some(Report { scores: vec![0.5], ..Default::default() });
        let result = |scored| TicketResult {
            number: 3,
            scored,
            traceparent: "t".into(),
            ..Default::default()
        };
        let bare = Some(Scored { group: None, report: report.clone() });
        let full = Some(Scored { group: Some(group.clone()), report });
        for (given, left, size) in [
            (full, bare.clone(), Some(group.encoded_len() as u64)),
            (bare.clone(), bare, None),
            (None, None, None),
        ] {
            let StoredResult { encoded, group_bytes } =
                outline(result(given).encode_to_vec()).unwrap();
            assert_eq!(
                (TicketResult::decode(&encoded[..]).unwrap(), group_bytes),
                (result(left), size)
            );
        }
    }
}
