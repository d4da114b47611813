//! A mixture of experts, as the kernels take it.
//!
//! A *pair* is a row with one of the experts that it chose. Matrices of pairs have a row's pairs
//! next to each other, in the order of its choices.
//!
//! *Routes* are the choices of a whole batch, `[rows][layers][chosen]`.

/// In routes, for a row of which a layer's choice is not known.
pub const UNROUTED: u16 = u16::MAX;

/// The shape of a model's routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// Those that have experts.
    pub layers: usize,
    pub experts: usize,
    /// By each row, in each layer.
    pub chosen: usize,
}

impl Routing {
    /// The length of one row's route.
    pub fn per_row(self) -> usize {
        self.layers * self.chosen
    }

    fn bytes_per_choice(self) -> usize {
        if self.experts <= u8::MAX.into() { 1 } else { 2 }
    }

    /// The bytes in which one row's route travels.
    pub fn encoded_len(self) -> usize {
        self.per_row() * self.bytes_per_choice()
    }

    /// Each choice plus one, low byte first. So one that is not known is 0.
    pub fn encode(self, route: &[u16]) -> Vec<u8> {
        let bytes = route.iter().map(|expert| expert.wrapping_add(1).to_le_bytes());
        bytes.flat_map(|bytes| bytes.into_iter().take(self.bytes_per_choice())).collect()
    }

    /// Fills the layers of `route` that are not known yet from an `encoded` one. It takes no choice
    /// that a router could not have made, since routes come from other processes.
    pub fn fill(self, route: &mut [u16], encoded: &[u8]) {
        if encoded.len() != self.encoded_len() {
            return;
        }
        let number = |bytes: &[u8]| u16::from_le_bytes([bytes[0], *bytes.get(1).unwrap_or(&0)]);
        let choices = encoded.chunks(self.bytes_per_choice()).map(|it| number(it).wrapping_sub(1));
        let choices = Vec::from_iter(choices);
        for (layer, given) in route.chunks_mut(self.chosen).zip(choices.chunks(self.chosen)) {
            let is_possible = |(place, expert): (usize, &u16)| {
                usize::from(*expert) < self.experts && !given[..place].contains(expert)
            };
            if layer[0] == UNROUTED && given.iter().enumerate().all(is_possible) {
                layer.copy_from_slice(given);
            }
        }
    }
}

/// One layer's choice of the experts with the largest logits.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// Counted among the layers that have experts.
    pub layer: usize,
    /// Whether the shares are a softmax over the chosen experts alone, and not over all.
    pub renormalizes: bool,
    /// Whether its rows are the batch's outputs.
    pub is_of_outputs: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_survives_the_journey_and_an_impossible_choice_does_not() {
        for experts in [8, 255, 256, 512] {
            let routing = Routing { layers: 5, experts, chosen: 2 };
            let last = experts as u16 - 1;
            let sent = [last, 0, UNROUTED, UNROUTED, 3, 3, 1, 2, 1, 600];
            let mut route = [UNROUTED; 10];
            route[6..8].copy_from_slice(&[5, 4]);
            let before = route;
            routing.fill(&mut route, &routing.encode(&sent)[1..]);
            assert_eq!(route, before);

            let mut encoded = routing.encode(&sent);
            *encoded.last_mut().unwrap() = if experts == 255 { 0 } else { 255 };
            routing.fill(&mut route, &encoded);
            let none = UNROUTED;
            assert_eq!(route, [last, 0, none, none, none, none, 5, 4, none, none]);
        }
    }
}
