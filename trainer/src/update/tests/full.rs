//! Every weight of each kind of model, against PyTorch.

use rollcage_model::Entry;

use super::*;

/// Its model is hollow, so all that it computes with has come through its own parameters.
fn learner(oracle: &Oracle) -> DeviceLearner<Cpu> {
    let trainee = Trainee::new(&oracle.model, None, false);
    let mut learner =
        DeviceLearner::new(&oracle.model.hollowed(), &trainee, Default::default()).unwrap();
    (&mut learner as &mut dyn Learner).put_start(&trainee, None).unwrap();
    learner.settle(0, &mut Peers::default()).unwrap();
    learner
}

/// Each tensor's error, as `measure` gives it from its entry and the values that the file at `path` has.
fn errors(
    oracle: &Oracle,
    path: &Value,
    measure: impl Fn(&Entry, &[f32]) -> f64,
) -> Vec<(f64, String)> {
    let name = &oracle.expected["name"];
    let expected = oracle.stored(path);
    let entries =
        BTreeMap::from_iter(oracle.model.table().table().entries().iter().map(|it| (&it.name, it)));
    assert_eq!(Vec::from_iter(entries.keys().copied()), Vec::from_iter(expected.keys()), "{name}");
    let error =
        |entry: &Entry| (measure(entry, &expected[&entry.name]), format!("{name} {}", entry.name));
    entries.into_values().map(error).collect()
}

fn assert_all_close(mut errors: Vec<(f64, String)>) {
    errors.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("the worst of {} tensors: {:?}", errors.len(), errors[0]);
    assert!(errors.iter().all(|(error, _)| *error < RELATIVE), "{:#?}", &errors[..20]);
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn every_weights_gradient_equals_pytorchs() {
    let mut all = Vec::new();
    for oracle in Oracle::all() {
        let case = &oracle.expected["full"];
        for settings in
            [json!({"recompute": "never"}), json!({"recompute": "always", "micro_batch_tokens": 1})]
        {
            let mut learner = learner(&oracle);
            let measured = gradient(
                &mut learner,
                &*objective(&case["config"]),
                &oracle.groups_of(case),
                settings,
            );
            assert!((measured.loss() - parse::<f64>(&case["loss"])).abs() < ABSOLUTE);
            let ours = learner.gradient().unwrap();
            all.extend(errors(&oracle, &case["grads"], |entry, theirs| {
                relative_error(&ours[entry.range.clone()], theirs)
            }));
        }
    }
    assert_all_close(all);
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn three_adamw_steps_move_every_weight_as_pytorchs_do() {
    let mut all = Vec::new();
    for oracle in Oracle::all() {
        let case = &oracle.expected["full"];
        let mut learner = learner(&oracle);
        let start = learner.column(0);
        take_three_steps(
            &mut learner,
            &case["adamw"],
            &*objective(&case["config"]),
            &oracle.groups_of(case),
        );
        let end = learner.column(0);
        all.extend(errors(&oracle, &case["adamw"]["weights"], |entry, theirs| {
            let start = &start[entry.range.clone()];
            let change = |values: &[f32]| {
                Vec::from_iter(values.iter().zip(start).map(|(new, old)| new - old))
            };
            relative_error(&change(&end[entry.range.clone()]), &change(theirs))
        }));
    }
    assert_all_close(all);
}
