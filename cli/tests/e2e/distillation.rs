//! Teachers beside the policy, in one process and as pools of their own.

use rollcage_proto::v1::Text;
use serde_json::{Value, json};

use crate::harness::*;

/// One environment of `count` prompts for each teacher's options.
fn recipe(workspace: &Workspace, batch_size: u32, teachers: &[(&str, usize, String)]) {
    let mut recipe = format!(
        "model.name = {:?}\ntrain = {{ batch_size = {batch_size}, max_staleness = 0 }}\ngrpo.loss = 'importance_sampling'\n",
        tiny_model("qwen3")
    );
    for (name, count, options) in teachers {
        workspace.write_rows(
            &format!("{name}.jsonl"),
            (0..*count).map(|n| json!({"prompt": format!("{name} {n}")})),
        );
        recipe += &format!(
            "[envs.{name}]\ntype = 'distill'\ntrain_dataset = '{name}.jsonl'\ngroup_size = 2\ntrain_max_tokens = 6\n\
             eval_max_tokens = 6\nmax_prompt_tokens = 20\ndata_path_to_save_groups = '{name}-groups.jsonl'\n{options}\n"
        );
    }
    workspace.write("tiny.toml", &recipe);
}

fn teacher(model: &str) -> String {
    format!("teacher = {:?}", tiny_model(model))
}

#[test]
fn ten_prompts_make_batches_of_four_four_and_two_and_then_the_run_is_over() {
    let workspace = Workspace::new();
    recipe(&workspace, 8, &[("only", 10, teacher("llama-tied"))]);
    for summary in ["Finished 3 steps, with 3 updates", "had finished already, after 3 steps"] {
        assert!(workspace.run("out", &[]).succeeds().stdout().contains(summary));
        let batches = Vec::from_iter(
            workspace.rows("out/batches.jsonl").iter().map(|row| row["groups"]["only"].clone()),
        );
        assert_eq!(json!(batches), json!([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]));
    }
}

#[tokio::test]
async fn two_teachers_in_a_cluster_keep_their_mix_and_their_own_sequences() {
    let (workspace, student) = (Workspace::new(), tiny_model("qwen3"));
    let (own_adapter, other) = (format!("{student}/adapter"), tiny_model("llama-tied"));
    let teachers = [
        (
            "major",
            12,
            format!("{}\nteacher_adapter = {own_adapter:?}\nweight = 3", teacher("qwen3")),
        ),
        ("minor", 9, "teacher = 'big'".to_owned()),
    ];
    recipe(&workspace, 8, &teachers);
    let (address, _roles) = workspace.cluster(&student);
    let trainer = workspace.start(&["trainer", "tiny.toml", "--server", &address, "--out", "out"]);
    let pools = [(&student, ["--adapter", &own_adapter]), (&other, ["--pool", "big"])];
    let pools = pools.map(|(model, more)| {
        Sampler::new(
            workspace.worker(model, &[&["--frozen", "--server", &address], &more[..]].concat()),
        )
    });
    assert!(trainer.succeeds().stderr().contains("minor: 5 of its 9 items go unused"));
    assert_eq!(workspace.status(&address)["frozen_workers"].as_array().unwrap().len(), 2);

    for ((name, groups), pool) in [("major", 3.0), ("minor", 1.0)].into_iter().zip(&pools) {
        assert_eq!(workspace.series("out", &format!("{name}/groups/trained")), [groups; 4]);
        assert_eq!(workspace.series("out", &format!("{name}/train/teacher_kl")).len(), 4);
        // Asked after training, the teacher still says what it said at every step.
        for group in workspace.rows(&format!("{name}-groups.jsonl")) {
            let reply = &group["trajectories"][1];
            let (_, theirs) = pool
                .score(ids(&parse::<Vec<u32>>(&group["prompt"])), &[parse(&reply["tokens"])])
                .await;
            assert!(max_difference(&teachers_logprobs(reply), &theirs) < 1e-5);
        }
    }
}

fn teachers_logprobs(reply: &Value) -> Vec<f32> {
    let [ours, advantages] = ["logprobs", "advantages"].map(|name| parse::<Vec<f32>>(&reply[name]));
    ours.iter().zip(advantages).map(|(ours, advantage)| ours + advantage).collect()
}

#[test]
fn a_teacher_that_reads_ids_otherwise_or_too_few_of_them_is_refused_before_any_sampling() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("llama-tied");
    recipe(&workspace, 8, &[("only", 10, format!("teacher = {model:?}"))]);
    workspace
        .edit_json("model/config.json", |config| config["max_position_embeddings"] = json!(64));
    workspace
        .run("short", &[])
        .fails_with(&["has a context of 64 tokens", "set max_token_length = 64"]);
    workspace.edit_json("model/tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    });
    workspace.run("swapped", &[]).fails_with(&[
        &model,
        &tiny_model("qwen3"),
        "different tokenizers: the token \"a\"",
    ]);
    assert!(workspace.rows("only-groups.jsonl").is_empty());
    workspace
        .run("cut", &["envs.only.rollout_top_k=5"])
        .fails_with(&["envs.only.teacher must be used without rollout_top_k"]);
}

#[test]
fn a_teacher_with_another_end_token_is_told_apart_from_one_with_another_template() {
    let workspace = Workspace::new();
    let base = workspace.copy_model("qwen3");
    for file in ["model/config.json", "model/generation_config.json"] {
        workspace.edit_json(file, |config| config["eos_token_id"] = json!(0));
    }
    workspace.edit_json("model/tokenizer_config.json", |config| {
        config["eos_token"] = json!("<|endoftext|>")
    });
    recipe(&workspace, 8, &[("only", 2, teacher("qwen3"))]);
    workspace
        .run("student", &[&format!("model.name={base}")])
        .fails_with(&["ends its turn with the token \"<|im_end|>\"", "add 2 to eos_token_id"]);
    let said =
        workspace.run("teacher", &[&format!("envs.only.teacher={base}")]).succeeds().stderr();
    assert!(
        said.contains("not an end token of the teacher") && !said.contains("template"),
        "{said}"
    );
}

#[test]
fn a_teacher_is_refused_unless_the_student_stops_at_its_end_token_too() {
    let workspace = Workspace::new();
    let other = workspace.copy_model("qwen3");
    workspace.edit_json("model/tokenizer_config.json", |config| {
        let template = config["chat_template"].as_str().unwrap();
        config["chat_template"] = template.replace("<|im_end|>", "<|endoftext|>").into();
        config["eos_token"] = json!("<|endoftext|>");
    });
    let stop_at = |ids: Value| {
        for file in ["model/config.json", "model/generation_config.json"] {
            workspace.edit_json(file, |config| config["eos_token_id"] = ids.clone());
        }
    };
    recipe(&workspace, 8, &[("only", 2, teacher("qwen3"))]);
    let student = format!("model.name={other}");
    stop_at(json!(0));
    workspace.run("refused", &[&student]).fails_with(&["add 2 to eos_token_id"]);
    stop_at(json!([0, 2]));
    workspace.run("taught", &[&student]).succeeds();
}

#[tokio::test]
async fn a_habit_that_sft_gives_a_teacher_is_distilled_and_both_agree_with_transformers() {
    let workspace = Workspace::new();
    let things =
        ["a canal", "a flute", "a tower", "a clock", "a magnet", "a kite", "a desert", "a camera"];
    let question = |thing: &str| json!([{"role": "system", "content": "Help."}, {"role": "user", "content": format!("Describe {thing}.")}]);
    let reply = |thing: &str| format!("Sure, {thing}.");
    workspace.write_rows(
        "habit.jsonl",
        things.map(|thing| json!({"prompt": question(thing), "completion": reply(thing)})),
    );
    let habit = ["train_dataset=habit.jsonl", "eval_dataset=", "epochs=6"]
        .map(|set| format!("--set=envs.sft.{set}"));
    workspace
        .start(&[&["run", "sft"][..], &habit.each_ref().map(String::as_str)].concat())
        .succeeds();

    let distil = |out: &str, sets: &[&str]| {
        let common = [
            &format!("teacher={MODEL}")[..],
            "custom_system_prompt=Help.",
            "train_max_tokens=3",
            "eval_max_tokens=3",
            "group_size=16",
        ];
        let sets = common.iter().chain(sets).map(|set| {
            format!("--set={}{set}", if set.starts_with("train.") { "" } else { "envs.distill." })
        });
        let args = Vec::from_iter(
            ["run", "distill", "--out", out, "--set=train.batch_size=32"]
                .map(String::from)
                .into_iter()
                .chain(sets),
        );
        workspace.start(&Vec::from_iter(args.iter().map(String::as_str))).succeeds();
    };
    distil("alone", &["train.steps=1", "eval_dataset=", "data_path_to_save_groups=alone.jsonl"]);
    let replies = Vec::from_iter(
        workspace
            .rows("alone.jsonl")
            .iter()
            .flat_map(|group| parse::<Vec<Value>>(&group["trajectories"])),
    );
    assert!(
        replies.len() == 32
            && replies
                .iter()
                .flat_map(|reply| parse::<Vec<f32>>(&reply["advantages"]))
                .all(|k| k.abs() < 1e-3)
    );

    let sets = [
        "teacher_adapter=runs/sft/adapter",
        "train_dataset=habit.jsonl",
        "epochs=6",
        "shuffle=false",
        "data_path_to_save_groups=taught.jsonl",
    ];
    distil("taught", &sets);
    let [kl, error] =
        ["eval/teacher_kl", "eval/teacher_kl_error"].map(|name| workspace.series("taught", name));
    println!("held-out divergence {kl:?}, with errors {error:?}");
    assert!(kl[0] - kl[1] > 3.0 * error[0].hypot(error[1]), "{kl:?} {error:?}");
    let compared = workspace.rollcage("compare taught@0 taught").succeeds().stdout();
    assert!(compared.contains("By reply_teacher_kl, B is lower."), "{compared}");

    let mut worker = Sampler::new(workspace.worker(MODEL, &[]));
    let mut cases = Vec::new();
    for thing in things {
        let ids = worker
            .client
            .encode(Text { text: reply(thing) + "<|im_end|>" })
            .await
            .unwrap()
            .into_inner()
            .ids;
        cases.push(json!({"messages": question(thing), "reply_prefix": "", "continuation": ids}));
    }
    let group =
        workspace.rows("taught.jsonl").into_iter().find(|group| group["number"] == 0).unwrap();
    cases.push(json!({"messages": question(things[0]), "reply_prefix": "", "continuation": group["trajectories"][0]["tokens"]}));
    let mut theirs = workspace.ask_peft(MODEL, "runs/sft/adapter", &cases);
    let taught = theirs.pop().unwrap();
    let loss = |key: &str| {
        let all = Vec::from_iter(theirs.iter().flat_map(|case| parse::<Vec<f64>>(&case[key])));
        -all.iter().sum::<f64>() / all.len() as f64
    };
    let trained = workspace.series("runs/sft", "train/loss");
    let evaluated = ["", "--adapter runs/sft/adapter"].map(|weights| {
        let line = format!("eval sft --json --set envs.sft.eval_dataset=habit.jsonl {weights}");
        parse::<f64>(&json_lines(&workspace.rollcage(&line).succeeds().stdout())[0]["eval/loss"])
    });
    let teachers = max_difference(
        &teachers_logprobs(&group["trajectories"][0]),
        &parse::<Vec<f32>>(&taught["adapter"]),
    );
    let errors = [
        trained[0] - loss("base"),
        evaluated[0] - loss("base"),
        evaluated[1] - loss("adapter"),
        teachers.into(),
    ];
    println!("SFT's losses and the teacher, against transformers: {errors:?}");
    assert!(
        group["prompt"] == taught["prompt"] && errors.iter().all(|error| error.abs() < 1e-3),
        "{errors:?}"
    );
}
