//! What a verdict earns.

pub(super) fn reward(verdict: Option<char>, answer: char) -> f32 {
    if verdict == Some(answer) { 1.0 } else { -1.0 }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::judge::verdict;
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_model_labelled_cases_get_their_rewards() {
        let cases = include_str!("verdict_cases.jsonl").lines();
        assert_eq!(cases.clone().count(), 26);
        for case in cases.map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let found =
                verdict(case["completion"].as_str().unwrap(), 4, case["item"]["thinking"] == true);
            let answer = case["item"]["answer"].as_str().unwrap().parse().unwrap();
            assert_eq!(reward(found, answer), case["reward"], "{}", case["why"]);
        }
    }
}
