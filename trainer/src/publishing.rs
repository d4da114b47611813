//! Sending every weight of a model to the workers, in the form of [`rollcage_model::whole`]. Each rank
//! is a [`Sender`] of its own shards, and the lead's [`Chain`] decides what they send.

use std::ops::Range;

use bytes::Bytes;
use rollcage_model::manifest::{PART_BYTES, in_parts};
use rollcage_model::whole::{Delivery, Encoding, Index, Stretch, catch_up, checksum, write_part};
use rollcage_proto::client::Server;
use rollcage_proto::v1::Version;
use rollcage_proto::weights::digest;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use crate::Error;
use crate::learner::Learner;
use crate::trainee::Trainee;

/// So that a worker which joins has no more than this many differences to apply.
const MOST_DIFFERENCES: usize = 50;

/// Of one rank's shards, or the sum over all.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Measure {
    pub(crate) checksum: u128,
    pub(crate) whole_bytes: u64,
    difference_bytes: u64,
}

impl Measure {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            checksum: self.checksum.wrapping_add(other.checksum),
            whole_bytes: self.whole_bytes + other.whole_bytes,
            difference_bytes: self.difference_bytes + other.difference_bytes,
        }
    }
}

/// What a version travels as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Form {
    Whole,
    /// From the version that was measured before it.
    Difference,
}

/// The places and the encoding of each stretch of a rank's shards. Each fits in a part.
fn stretches(learner: &dyn Learner, trainee: &Trainee) -> Vec<(Range<usize>, Encoding)> {
    let mut all = Vec::new();
    for (block, share) in learner.shares().into_iter().take(trainee.blocks.len()).enumerate() {
        let encoding = Encoding::of_matrices(block > 0 && learner.stores_bf16());
        let most = PART_BYTES / encoding.width();
        all.extend(
            share.clone().step_by(most).map(|start| (start..share.end.min(start + most), encoding)),
        );
    }
    all
}

fn show(
    learner: &dyn Learner,
    trainee: &Trainee,
    places: Range<usize>,
    reader: &mut dyn FnMut(&[u8]),
) {
    match trainee.blocks[0].contains(&places.start) {
        true => reader(&learner.saved(0, places)),
        false => learner.show_stored(places, reader),
    }
}

#[derive(Default)]
pub(crate) struct Sender {
    /// Of each stretch in bf16, as it was last measured.
    last: Vec<Vec<u8>>,
    /// What led to that from the measure before.
    difference: Vec<Stretch>,
}

impl Sender {
    /// Takes in the learner's weights as they are now. Unless they `travel`, it only sums them up.
    pub(crate) fn measure(
        &mut self,
        learner: &dyn Learner,
        trainee: &Trainee,
        travel: bool,
    ) -> Measure {
        let stretches = stretches(learner, trainee);
        self.last.resize(stretches.len(), Vec::new());
        self.difference.clear();
        let mut measure = Measure::default();
        for ((places, encoding), last) in stretches.into_iter().zip(&mut self.last) {
            let start = places.start;
            show(learner, trainee, places, &mut |bytes| {
                measure.checksum = measure.checksum.wrapping_add(checksum(start, bytes, encoding));
                measure.whole_bytes += bytes.len() as u64;
                if !travel || !learner.stores_bf16() {
                    return;
                }
                let (encoding, bytes) = match encoding {
                    Encoding::Bf16 if last.is_empty() => return last.extend(bytes),
                    Encoding::Bf16 => (Encoding::Difference, catch_up(last, bytes)),
                    _ => (encoding, bytes.into()),
                };
                measure.difference_bytes += bytes.len() as u64;
                self.difference.extend((!bytes.is_empty()).then_some(Stretch {
                    start,
                    encoding,
                    bytes,
                }));
            });
        }
        measure
    }

    /// Stores what it has just measured as parts of `version`. Gives each one's digest and size.
    pub(crate) async fn send(
        &mut self,
        learner: &dyn Learner,
        trainee: &Trainee,
        form: Form,
        (server, token, version): (&Server, &str, &Version),
    ) -> Result<Vec<(String, u64)>, Error> {
        let mut sent = Vec::new();
        let mut put = async |part: Bytes| {
            let digest = digest(&part);
            sent.push((digest.clone(), part.len() as u64));
            server.put_file(token, version.part(digest), part).await
        };
        if form == Form::Difference {
            for part in
                in_parts(std::mem::take(&mut self.difference), PART_BYTES, |it| it.bytes.len())
            {
                put(write_part(&part)).await?;
            }
            return Ok(sent);
        }
        let size = |(places, encoding): &(Range<usize>, Encoding)| places.len() * encoding.width();
        for part in in_parts(stretches(learner, trainee), PART_BYTES, size) {
            let read = |(places, encoding): (Range<usize>, Encoding)| {
                let mut stretch = Stretch { start: places.start, encoding, bytes: Vec::new() };
                show(learner, trainee, places, &mut |bytes| stretch.bytes = bytes.into());
                stretch
            };
            put(block_in_place(|| write_part(&Vec::from_iter(part.into_iter().map(read))))).await?;
        }
        Ok(sent)
    }
}

/// What the rollout server has been sent in this session.
#[derive(Default)]
pub(crate) struct Chain(pub(crate) Option<Index>);

impl Chain {
    /// The forms in which the version with this `digest` has to be sent, in order.
    pub(crate) fn forms(&self, digest: &str, measure: Measure) -> Vec<Form> {
        let Some(index) = &self.0 else { return vec![Form::Whole] };
        if index.digest() == digest {
            return Vec::new();
        }
        if !index.is_bf16 || measure.difference_bytes >= measure.whole_bytes {
            return vec![Form::Whole];
        }
        let for_a_newcomer = &index.way_from(None)[1..];
        let bytes: u64 = for_a_newcomer.iter().map(|difference| difference.bytes).sum();
        let is_long = for_a_newcomer.len() >= MOST_DIFFERENCES
            || index.differences.len() > 2 * MOST_DIFFERENCES;
        match is_long || bytes + measure.difference_bytes > measure.whole_bytes {
            true => vec![Form::Difference, Form::Whole],
            false => vec![Form::Difference],
        }
    }

    /// Notes that `version` has been sent in this `form`, as these `parts`.
    pub(crate) fn add(
        &mut self,
        form: Form,
        version: &Version,
        parts: Vec<(String, u64)>,
        base: &str,
        is_bf16: bool,
    ) {
        let (parts, sizes): (_, Vec<u64>) = parts.into_iter().unzip();
        let Version { step, digest, .. } = version.clone();
        let delivery = Delivery { from: None, step, digest, parts, bytes: sizes.iter().sum() };
        if let (Form::Difference, Some(index)) = (form, &mut self.0) {
            let from = Some(index.digest().into());
            return index.differences.push(Delivery { from, ..delivery });
        }
        let last = self.0.take().and_then(|mut index| index.differences.pop());
        let differences = Vec::from_iter(last.filter(|last| last.digest == delivery.digest));
        self.0 = Some(Index { base: base.into(), is_bf16, whole: delivery, differences });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps at which a whole copy of 1000 bytes is sent, if each difference has this size.
    fn whole_steps(difference_bytes: u64, is_bf16: bool, steps: u64) -> Vec<u64> {
        let mut chain = Chain::default();
        let mut whole = Vec::new();
        for step in 0..steps {
            let version = Version { step, digest: step.to_string(), ..Default::default() };
            let measure = Measure { checksum: 0, whole_bytes: 1000, difference_bytes };
            for form in chain.forms(&version.digest, measure) {
                whole.extend((form == Form::Whole).then_some(step));
                chain.add(form, &version, vec![(String::new(), difference_bytes)], "", is_bf16);
            }
            let index = chain.0.as_ref().unwrap();
            assert_eq!(
                (index.digest(), chain.forms(index.digest(), measure)),
                (&version.digest[..], Vec::new())
            );
            if step > 0 {
                let way = index.way_from(Some(&(step - 1).to_string()));
                assert_eq!(
                    (way.len(), way[0].from.is_some()),
                    (1, is_bf16 && difference_bytes < 1000)
                );
            }
        }
        whole
    }

    #[test]
    fn a_whole_copy_is_sent_once_the_differences_outweigh_it_or_are_many() {
        assert_eq!(whole_steps(300, true, 10), [0, 4, 8]);
        assert_eq!(whole_steps(1, true, 110), [0, 51, 102]);
        assert_eq!(whole_steps(1200, true, 3), [0, 1, 2]);
        assert_eq!(whole_steps(0, false, 3), [0, 1, 2]);
    }
}
