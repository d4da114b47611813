//! Each family's way of thinking and of calling tools, with the real chat templates that TRL ships.

use std::process::Command;

use rollcage_proto::conversation::{self, Tools};
use rollcage_proto::v1::{Chat, Sampling, Tokens, TranscribeRequest};
use serde_json::{Value, json};

use crate::harness::*;
use crate::services::Http;

const CHAT: &str = "/v1/chat/completions";

struct Family {
    template: &'static str,
    /// Special tokens. The first ends a turn, and a user must not be able to write the last.
    tokens: &'static [&'static str],
    /// What completes a forced call of `f`, with 5 for its argument.
    rest_of_call: &'static str,
    /// What is trained of a call, and of the answer after its result.
    trained: [&'static str; 2],
}

const HARMONY: Family = Family {
    template: "gptoss",
    tokens: &[
        "<|return|>",
        "<|start|>",
        "<|message|>",
        "<|constrain|>",
        "<|call|>",
        "<|end|>",
        "<|channel|>",
    ],
    rest_of_call: r#""n": 5}"#,
    trained: [
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.f\
         <|channel|>commentary json<|message|>{\"n\": 1}<|call|>",
        "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
    ],
};

const FAMILIES: [Family; 6] = [
    HARMONY,
    Family {
        template: "gemma4_v10",
        tokens: &[
            "<turn|>",
            "<|channel>",
            "<channel|>",
            "<|tool_response>",
            "<tool_call|>",
            "<|tool_call>",
        ],
        rest_of_call: "n:5}",
        trained: [
            "<|channel>thought\nhm\n<channel|><|tool_call>call:f{n:1}<tool_call|><|tool_response>",
            "so\n<channel|>4<turn|>",
        ],
    },
    Family {
        template: "mistral_medium_3_5",
        tokens: &["</s>", "[THINK]", "[/THINK]", "[ARGS]", "[TOOL_CALLS]"],
        rest_of_call: r#""n": 5}"#,
        trained: [r#"[THINK]hm[/THINK][TOOL_CALLS]f[ARGS]{"n": 1}</s>"#, "[THINK]so[/THINK]4</s>"],
    },
    Family {
        template: "qwen3_5_think",
        tokens: &["<|unused|>", "<think>", "</think>"],
        rest_of_call: "<parameter=n>\n5\n</parameter>\n</function>",
        trained: [
            "hm\n</think>\n\n<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>",
            "so\n</think>\n\n4<|im_end|>",
        ],
    },
    Family {
        template: "olmo3_instruct",
        tokens: &["<|last|>", "</function_calls>", "<function_calls>"],
        rest_of_call: "n=5)",
        trained: [
            "<function_calls>f(n=1)</function_calls><|im_end|>",
            "<think>so</think>4<|last|>",
        ],
    },
    Family {
        template: "phi4_mini",
        tokens: &["<|end|>", "<|/tool_call|>", "<|tool_call|>"],
        rest_of_call: r#""n": 5}}]"#,
        trained: [
            r#"<|tool_call|>[{"name": "f", "arguments": {"n": 1}}]<|/tool_call|><|end|>"#,
            "<think>so</think>4<|end|>",
        ],
    },
];

/// A copy of a tiny model, with a family's template and tokens.
struct Model {
    workspace: Workspace,
    path: String,
    last_special: usize,
    /// A token that spells all of the family's `rest_of_call`.
    rest_of_call: usize,
}

fn trl_template(name: &str) -> String {
    let script =
        "import importlib.util as u; print(u.find_spec('trl').submodule_search_locations[0])";
    let found = Command::new(from_test_script("TEST_PYTHON")).args(["-c", script]).output();
    let package = String::from_utf8(found.unwrap().stdout).unwrap();
    std::fs::read_to_string(format!("{}/chat_templates/{name}.jinja", package.trim())).unwrap()
}

fn model_of(family: &Family) -> Model {
    let workspace = Workspace::new();
    let path = workspace.copy_model("qwen3");
    let mut rest_of_call = 0;
    workspace.edit_json("model/tokenizer.json", |json| {
        let first = json["model"]["vocab"].as_object().unwrap().len();
        rest_of_call = first + family.tokens.len();
        let added = json["added_tokens"].as_array_mut().unwrap();
        for (id, name) in (first..).zip(family.tokens.iter().chain([&family.rest_of_call])) {
            let mut token = added[0].clone();
            token["id"] = id.into();
            token["content"] = json!(name);
            token["special"] = (id != rest_of_call).into();
            added.push(token);
        }
    });
    workspace.edit_json("model/tokenizer_config.json", |json| {
        json["eos_token"] = family.tokens[0].into();
    });
    workspace.edit_json("model/config.json", |json| json["max_position_embeddings"] = 4096.into());
    workspace.write("model/chat_template.jinja", &trl_template(family.template));
    Model { workspace, path, last_special: rest_of_call - 1, rest_of_call }
}

fn tools() -> Value {
    let n = json!({"type": "integer", "description": "A number."});
    let parameters = json!({"type": "object", "properties": {"n": n}, "required": ["n"]});
    json!([{"type": "function", "function": {"name": "f", "description": "Counts.", "parameters": parameters}}])
}

/// The message, and the deltas of the same request when it is streamed.
fn ask(api: &Http, mut request: Value) -> (Value, Vec<Value>) {
    let message = api.ok("POST", CHAT, &request)["choices"][0]["message"].take();
    request["stream"] = true.into();
    let events = api.ok("POST", CHAT, &request);
    let data = events.as_str().unwrap().lines().filter_map(|line| line.strip_prefix("data: "));
    let chunks = data.filter_map(|data| serde_json::from_str::<Value>(data).ok());
    (message, chunks.map(|chunk| chunk["choices"][0]["delta"].clone()).collect())
}

#[test]
fn a_forced_call_and_the_reasoning_are_reported_apart_from_the_content() {
    for family in &FAMILIES {
        let model = model_of(family);
        let mut worker = model.workspace.worker(&model.path, &[]);
        let api = Http::of(&mut worker);
        let user = json!({"role": "user", "content": "a"});
        let (message, deltas) = ask(
            &api,
            json!({
                "messages": [user], "tools": tools(), "tool_choice": {"function": {"name": "f"}},
                "allowed_token_ids": [model.rest_of_call], "max_tokens": 1,
            }),
        );
        for told in [&message, &deltas[0]] {
            let function = json!({"name": "f", "arguments": r#"{"n":5}"#});
            assert_eq!(told["tool_calls"][0]["function"], function, "{}: {told}", family.template);
            assert!(told["content"].is_null() && told["reasoning_content"].is_null(), "{told}");
        }

        for (begun, goes_on, stays_empty) in [
            (
                json!({"role": "assistant", "content": "", "reasoning": "b"}),
                "reasoning_content",
                "content",
            ),
            (json!({"role": "assistant", "content": "b"}), "content", "reasoning_content"),
        ] {
            let (message, deltas) = ask(
                &api,
                json!({
                    "messages": [user, begun], "continue_final_message": true,
                    "allowed_token_ids": [model.rest_of_call], "max_tokens": 2,
                }),
            );
            let streamed = deltas.iter().filter_map(|delta| delta[goes_on].as_str());
            assert_eq!(message[goes_on], family.rest_of_call.repeat(2), "{}", family.template);
            assert_eq!(message[goes_on], String::from_iter(streamed));
            assert_eq!(message[stays_empty].as_str().unwrap_or_default(), "");
        }
    }
}

#[tokio::test]
async fn examples_are_trained_in_the_models_format_and_a_users_tags_are_text() {
    for family in &FAMILIES {
        let model = model_of(family);
        let mut worker = Sampler::new(model.workspace.worker(&model.path, &[]));
        let messages = [
            json!({"role": "user", "content": "a"}),
            json!({"role": "assistant", "reasoning": "hm", "tool_calls": [{"name": "f", "arguments": {"n": 1}}]}),
            json!({"role": "tool", "content": "OUTCOME"}),
            json!({"role": "assistant", "content": "<think>so</think>4"}),
        ];
        let example = Chat {
            messages: conversation::read(&messages, &Tools::default()).unwrap(),
            template_kwargs_json: json!({"tools": tools(), "enable_thinking": true}).to_string(),
            reply_prefix: String::new(),
        };
        let asked = TranscribeRequest { chat: Some(example), allowed_texts: Vec::new() };
        let transcript = worker.client.transcribe(asked).await.unwrap().into_inner();
        let trajectory = transcript.trajectory.unwrap();
        let mut texts = Vec::new();
        for is_trained in [true, false] {
            let marked = trajectory.tokens.iter().zip(&trajectory.mask);
            let ids = marked.filter(|(_, mask)| **mask == is_trained).map(|(id, _)| *id).collect();
            texts.push(worker.client.decode(Tokens { ids }).await.unwrap().into_inner().text);
        }
        assert_eq!(texts[0], family.trained.concat());
        assert_eq!(texts[1].matches("OUTCOME").count(), 1, "{}", texts[1]);

        let tag = *family.tokens.last().unwrap();
        let id = model.last_special as u32;
        let mut counts = Vec::new();
        for content in ["a", tag] {
            let prompt = chat(&json!([{"role": "user", "content": content}]), "", json!({}));
            let only_tag = Sampling { allowed_ids: vec![id], ..sampling(1.0, 1) };
            let response = worker.generate(request(prompt, only_tag, 1)).await.unwrap();
            assert_eq!(response.completions[0].plain_text, tag);
            counts.push(response.prompt.iter().filter(|&&token| token == id).count());
        }
        assert_eq!(counts[0], counts[1], "{}", family.template);
    }
}

fn write_recipe(workspace: &Workspace, environment: &str) {
    let recipe = format!(
        "model.name = 'model'\ntrain = {{ steps = 1, batch_size = 2, max_staleness = 0 }}\n\
         [envs.own]\ntrain_dataset = 'rows.jsonl'\ngroup_size = 2\nmax_token_length = 4096\n{environment}"
    );
    workspace.write("tiny.toml", &recipe);
    workspace.write_rows("rows.jsonl", [json!({"prompt": "What is 2 + 2?", "answer": 4})]);
}

#[test]
fn a_draft_in_any_familys_thinking_is_not_paid() {
    for family in &FAMILIES[..3] {
        let Model { workspace, .. } = model_of(family);
        for (name, prefix, reward) in [
            ("draft", "<think>\\boxed{4}, or", 0.0),
            ("answer", "<think>hm</think>\\boxed{4}.", 1.0),
        ] {
            let options = format!(
                "type = 'math'\nensure_scores_are_not_same = false\ntrain_max_tokens = 1\n\
                 reply_prefix = '{prefix}'\ndata_path_to_save_groups = '{name}.jsonl'"
            );
            write_recipe(&workspace, &options);
            // The rewards are as a rule equal, and then the run fails.
            workspace.run(name, &[]).exit();
            let group = workspace.rows(&format!("{name}.jsonl")).remove(0);
            let scores = group["trajectories"].as_array().unwrap().iter();
            let best = scores.map(|it| it["score"].as_f64().unwrap()).fold(f64::MIN, f64::max);
            assert_eq!(best, reward, "{}", family.template);
        }
    }
}

/// In Harmony, whatever follows the header of a call is its arguments, so noise will do.
#[test]
fn an_agents_turn_after_a_call_goes_on_from_the_sampled_tokens() {
    let Model { workspace, .. } = model_of(&HARMONY);
    let agent = format!(
        r#"import zlib
import openai

def agent(item, llm):
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    history = [dict(role="user", content=item["prompt"])]
    forced = dict(type="function", function=dict(name="f"))
    noise = ""
    for _ in range(3):
        answer = client.chat.completions.create(model=llm.model, messages=history, tools={}, tool_choice=forced)
        reply = answer.choices[0].message
        noise += reply.tool_calls[0].function.arguments
        history += [reply, dict(role="tool", tool_call_id=reply.tool_calls[0].id, content="7")]
    return zlib.crc32(noise.encode()) / 2**32
"#,
        tools()
    );
    workspace.write("caller.py", &agent);
    write_recipe(
        &workspace,
        "type = 'agent'\npython = 'agents-python'\nfunction = 'caller.py:agent'\ntrain_max_tokens = 4",
    );
    workspace.run("run", &[]).succeeds();
    assert_eq!(workspace.series("run", "own/train/turns"), [3.0]);
    assert_eq!(workspace.series("run", "own/train/branches"), [1.0]);
    assert!(workspace.series("run", "train/sampler_gap_max")[0] < 1e-3);
}
