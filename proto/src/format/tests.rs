use serde_json::{Value, json};

use super::*;
use crate::conversation::{self, Tools};
use crate::thinking::after_thinking;
use crate::v1::Chat;

fn of_template(template: &str) -> Format {
    Format::of(&Clues { template, ..Default::default() })
}

/// From a template that has just the marks of a family's own.
fn family(name: &str) -> Format {
    of_template(match name {
        "usual" => "<think> <tool_call> tool_calls",
        "granite" => "<|tool_call|>",
        "phi" => "<|tool_call|> message['tools']",
        "old mistral" => "[TOOL_CALLS] tool_calls",
        "mistral" => "[THINK] [TOOL_CALLS] [ARGS] tool_calls",
        "olmo" => "<function_calls> tool_calls",
        "xml" => "<think> <tool_call> <parameter= tool_calls",
        "gemma" => "<|channel> <|tool_call> tool_calls",
        "harmony" => "<|channel|> tool_calls",
        _ => panic!("{name}"),
    })
}

fn tools() -> Vec<Value> {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "l": {"type": ["array", "null"]},
        "e": {"enum": ["1", "2"]},
    });
    vec![json!({"function": {"name": "f", "parameters": {"properties": properties}}})]
}

/// `reasoning ¦ content ¦ calls`. It is the same however the text is cut.
fn parsed(parser: &Parser, text: &str) -> String {
    let outcomes = [1, 2, 3, 7, text.len()].map(|size| {
        let mut parser = parser.clone();
        let characters = Vec::from_iter(text.chars());
        let parts = characters.chunks(size).map(|part| (String::from_iter(part), false));
        let mut whole = Reply::default();
        for (part, is_last) in parts.chain([(String::new(), true)]) {
            let reply = parser.push(&part, is_last);
            whole.reasoning += &reply.reasoning;
            whole.content += &reply.content;
            whole.calls.extend(reply.calls);
        }
        let calls = whole.calls.iter().map(|call| format!("{}{}", call.name, call.arguments));
        format!("{}¦{}¦{}", whole.reasoning, whole.content, Vec::from_iter(calls).join(" "))
    });
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone()
}

fn parser(name: &str) -> Parser {
    Parser::new(family(name), &tools(), name != "usual")
}

const ANALYSIS: &str = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant";

#[test]
fn the_declaration_wins_over_the_template_and_that_over_the_tokens() {
    let declaration =
        json!({"open_pattern": r"<\|tool_call>call:", "open": "<|channel>"}).to_string();
    let mistral = "[THINK] [TOOL_CALLS] [ARGS]";
    for (declaration, template, tokens, expected) in [
        (&declaration[..], "<tool_call>", "", (Thinking::Gemma, Calls::Gemma)),
        ("", "<tool_call>", mistral, (Thinking::Tags, Calls::Json)),
        ("", "message.tool_calls", mistral, (Thinking::Tags, Calls::Json)),
        ("", "", "<|end|> <|tool_call|>", (Thinking::Tags, Calls::List)),
        ("", "", "<|channel|>", (Thinking::Tags, Calls::Json)),
    ] {
        let format = Format::of(&Clues { declaration, template, tokens });
        assert_eq!((format.thinking, format.calls), expected, "{template} {tokens}");
        assert_eq!(Format::from_json(&format.to_json()), format);
    }
    assert!(Format::from_json("").is_usual());
}

#[test]
fn each_familys_reply_is_split() {
    let cases = [
        ("usual", "<think>hm</think>4", "¦<think>hm</think>4¦"),
        (
            "usual",
            "Café: <tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": \"</tool_call>\"}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"b\", \"arguments\": {}}",
            r#"¦Café: ¦a{"x":"</tool_call>"} b{}"#,
        ),
        ("usual", r#"<tool_call>[{"name": "a", "arguments": {}}]</tool_call>"#, "¦¦a{}"),
        ("usual", r#" {"name": "a", "parameters": {"x": 1}}"#, r#"¦¦a{"x":1}"#),
        ("granite", r#"<|tool_call|>[{"name": "a", "arguments": {}}]"#, "¦¦a{}"),
        ("granite", r#"<tool_call>[{"arguments": {}, "name": "a"}]"#, "¦¦a{}"),
        ("granite", r#"[{"name": "a", "arguments": {}}]"#, "¦¦a{}"),
        ("phi", r#"<|tool_call|>[{"name": "a", "arguments": {}}]<|/tool_call|>"#, "¦¦a{}"),
        (
            "old mistral",
            r#"[TOOL_CALLS] [{"name": "a", "arguments": {}, "id": "abcdefghi"}, {"name": "b", "arguments": {}}]"#,
            "¦¦a{} b{}",
        ),
        (
            "mistral",
            r#"[THINK]hm [TOOL_CALLS]x[ARGS]{}[/THINK]So[TOOL_CALLS]a[ARGS]{"s": "[THINK]"}[TOOL_CALLS]b[CALL_ID]123456789[ARGS]{}"#,
            r#"hm [TOOL_CALLS]x[ARGS]{}¦So¦a{"s":"[THINK]"} b{}"#,
        ),
        ("mistral", "[THINK]It may be 4", "It may be 4¦¦"),
        (
            "olmo",
            "<function_calls>a.b(s='it\\'s)', n=-1.5, l=[True, null, (1,)], d={\"k\": \"\\ud83d\\ude42\"})\nc(s=\"\"\"x\n\\d\"\"\")</function_calls>",
            r#"¦¦a.b{"s":"it's)","n":-1.5,"l":[true,null,[1]],"d":{"k":"🙂"}} c{"s":"x\n\\d"}"#,
        ),
        ("xml", "<think>\nhm\n</think>\n\nUse <think>.", "hm¦Use <think>.¦"),
        (
            "xml",
            "<think>\n\n</think>\n\n<tool_call>\n<function=f>\n<parameter=s>\n 7\n</parameter> x\n\n</parameter>\n\
             <parameter=n>\n7\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n<parameter=o>\n7\n</parameter>\n\
             <parameter=l>\n[1]\n</parameter>\n<parameter=e>\n1\n</parameter>\n</function>\n</tool_call>\n\
             <tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter>\n<parameter=n>\nmany\n</parameter>\n</function>\n</tool_call>",
            r#"¦¦f{"s":" 7\n</parameter> x\n","n":7,"b":true,"o":"7","l":[1],"e":"1"} f{"s":"7","n":"many"}"#,
        ),
        ("gemma", "<|channel>thought\nhm\n<channel|>4", "hm¦4¦"),
        (
            "gemma",
            r#"<|tool_call>call:a{d:{k:[1,null]},s:<|"|>"x",}\n<|"|>}<tool_call|><|tool_call>call:b{}<tool_call|>"#,
            r#"¦¦a{"d":{"k":[1,null]},"s":"\"x\",}\\n"} b{}"#,
        ),
        ("harmony", &format!("{ANALYSIS}<|channel|>final<|message|>4<|return|>"), "hm¦4¦"),
        ("harmony", &format!("{ANALYSIS}<|channel|>fin"), "hm¦¦"),
        (
            "harmony",
            &format!("{ANALYSIS} to=functions.a<|channel|>commentary json<|message|>{{}}"),
            "hm¦¦a{}",
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant\
             <|channel|>commentary to=functions.a <|constrain|>json<|message|>{\"n\": 1}<|call|>",
            r#"¦Wait.¦a{"n":1}"#,
        ),
        ("harmony", "<|channel|>analysis to=python<|message|>1 + 1", r#"¦¦python"1 + 1""#),
    ];
    for (name, text, expected) in cases {
        assert_eq!(parsed(&parser(name), text), expected, "{name}: {text}");
    }
}

#[test]
fn what_is_no_call_stays_text() {
    let deep = format!("<function_calls>a(x={}", "[".repeat(10_000));
    for (name, text) in [
        ("usual", r#"{"name": "Ada"}"#),
        ("usual", "a <tool b"),
        ("usual", "<tool_call>{\"name\": \"a\", \"argu"),
        ("usual", r#"So {"name": "a", "arguments": {}}"#),
        ("granite", "[]"),
        ("mistral", "[TOOL_CALLS]a[ARGS]{\"x\": "),
        ("olmo", "<function_calls>a(1)</function_calls>"),
        ("olmo", &deep),
        ("xml", "<tool_call>\n<function=f>\n<parameter=s>\ncut"),
        ("gemma", "<|tool_call>call:a{s:<|\"|>cut"),
        ("harmony", "No header."),
    ] {
        assert_eq!(parsed(&parser(name), text), format!("¦{text}¦"), "{name}");
    }
}

#[test]
fn a_forced_call_is_found_after_its_opening() {
    for (name, prompt, after_name, arguments) in [
        ("granite", "", r#"f", "arguments": {"#, r#""n": 1}}]"#),
        ("old mistral", "", r#"f", "arguments": {"#, r#""n": 1}}]"#),
        ("mistral", "", "f[ARGS]{", r#""n": 1}"#),
        ("olmo", "", "f(", "n=1)</function_calls>"),
        ("xml", "<think>\n", "f>\n", "<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"),
        ("gemma", "<|channel>thought\n", "f{", "n:1}<tool_call|>"),
        ("harmony", "", "f<|message|>{", r#""n": 1}"#),
    ] {
        for (tool, rest) in [(Some("f"), arguments), (None, &format!("{after_name}{arguments}"))] {
            let start = family(name).reply_start(prompt, &usual_call_opening(tool));
            assert_eq!(parsed(&parser(name).after(&start), rest), r#"¦¦f{"n":1}"#, "{start}");
        }
    }
}

#[test]
fn a_prefix_is_put_into_the_models_format() {
    for (name, prompt, prefix, expected) in [
        ("usual", "<think>\n", "<think>x</think>", "<think>x</think>"),
        ("xml", "<think>\n", "So", "So"),
        ("xml", "<think>\n", "<think></think>So", "\n</think>\n\nSo"),
        ("mistral", "", "<think>hm</think>So", "[THINK]hm[/THINK]So"),
        ("gemma", "", "<think>\nhm", "<|channel>thought\nhm"),
        ("gemma", "<|channel>thought\n<channel|>", "[[", "[["),
        ("harmony", "", "", ""),
        ("harmony", "", "[[", "<|channel|>final<|message|>[["),
        ("harmony", "", "<think>hm</think>", &format!("{ANALYSIS}<|channel|>final<|message|>")),
    ] {
        assert_eq!(family(name).prefix(prompt, prefix), expected, "{name}: {prefix}");
    }
}

#[test]
fn a_reward_never_takes_thinking_for_the_answer() {
    for (name, reply, answer) in [
        ("mistral", "[THINK]3[/THINK]4", "4"),
        ("mistral", "3[/THINK]4", "4"),
        ("mistral", "[THINK]3</think>3", ""),
        ("mistral", "[THINK]3</th[THINK]ink>3", ""),
        ("mistral", "[THINK]3[/THINK]4[THINK]5", ""),
        ("gemma", "<|channel>thought\n3<channel|>4", "4"),
        ("gemma", "<|channel>3", ""),
        ("xml", "<think>\n3", ""),
        ("harmony", &format!("{ANALYSIS}<|channel|>final<|message|>4"), "4"),
        ("harmony", "<|channel|>analysis<|message|>3</think>3", ""),
        ("harmony", "<|channel|>analysis<|message|>3<|end|>3", ""),
        ("harmony", "<|channel|>analysis 3", ""),
        ("harmony", "<|channel|>other<|message|>3<|end|>", ""),
        ("harmony", "<|channel|>commentary to=python<|message|>3", ""),
    ] {
        assert_eq!(after_thinking(&family(name).to_usual(reply, &[])), answer, "{reply}");
    }
}

#[test]
fn environments_see_calls_in_the_usual_format() {
    let usual = "<think>hm</think><tool_call>\n{\"name\":\"f\",\"arguments\":{}}\n</tool_call>";
    for (name, reply) in [
        ("mistral", "[THINK]hm[/THINK][TOOL_CALLS]f[ARGS]{}"),
        ("olmo", "<think>hm</think><function_calls>f()</function_calls>"),
        ("xml", "<think>hm</think><tool_call>\n<function=f>\n</function>\n</tool_call>"),
        ("gemma", "<|channel>thought\nhm<channel|><|tool_call>call:f{}<tool_call|>"),
        ("harmony", &format!("{ANALYSIS}<|channel|>commentary to=functions.f<|message|>{{}}")),
    ] {
        assert_eq!(family(name).to_usual(reply, &tools()), usual, "{name}");
    }
}

#[test]
fn a_history_in_the_usual_format_is_put_as_the_template_needs_it() {
    let usual = r#"<think>hm</think><tool_call>{"name":"f","arguments":{"n":1}}</tool_call>"#;
    let messages =
        ["user", "assistant", "tool"].map(|role| json!({"role": role, "content": usual}));
    let chat = Chat {
        messages: conversation::read(&messages, &Tools::default()).unwrap(),
        template_kwargs_json: json!({"tools": tools()}).to_string(),
        ..Default::default()
    };
    assert_eq!(family("usual").history(&chat), chat);
    let spelt = r#"<think>hm</think><|tool_call|>[{"name": "f", "arguments": {"n": 1}}]"#;
    for (name, content, reasoning) in [
        ("granite", spelt, None),
        ("xml", "<think>hm</think>", None),
        ("mistral", "[THINK]hm[/THINK]", None),
        ("harmony", "", Some("hm")),
    ] {
        let history = family(name).history(&chat);
        assert_eq!(family(name).history(&history), history);
        let [user, reply, result] =
            [0, 1, 2].map(|at| conversation::to_json(&history.messages[at]));
        assert!(user["content"] == usual && result["content"] == usual);
        assert_eq!(reply["content"], content);
        assert_eq!(reply["reasoning_content"].as_str(), reasoning);
        if name != "granite" {
            let call = &reply["tool_calls"][0];
            assert_eq!(call["function"], json!({"name": "f", "arguments": {"n": 1}}));
            assert_eq!(call["id"], result["tool_call_id"]);
            assert_eq!(call["id"].as_str().unwrap().len() == 9, name == "mistral");
        }
    }
}
