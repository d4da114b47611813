use super::*;

fn as_read(messages: Value, tools: &Tools) -> Result<Value, String> {
    Ok(read(messages.as_array().unwrap(), tools)?.iter().map(to_json).collect())
}

fn weather() -> Value {
    let parameters = json!({"properties": {"city": {"type": "string"}, "day": {"default": null}}});
    json!({"type": "function", "function": {"name": "weather", "parameters": parameters}})
}

#[test]
fn every_dialect_gives_the_same_messages() {
    let call = json!({"name": "weather", "arguments": {"city": "Oslo", "day": null}});
    let plain = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain\nin Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "{\"mm\":3}"},
        {"role": "assistant", "content": "3", "weight": 0},
    ]);
    let as_string = json!({"name": "weather", "arguments": call["arguments"].to_string()});
    let openai = json!([
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "text": "Rain"}, {"type": "input_text", "text": "in Oslo?"}]},
        {"role": "assistant", "content": null, "tool_calls": [{"type": "function", "function": as_string}]},
        {"role": "tool", "content": {"mm": 3}},
        {"role": "assistant", "content": 3, "weight": 0.0, "tool_calls": []},
    ]);
    let sharegpt = json!([
        {"from": "system", "value": "Be brief."},
        {"From": " Human", "Value": "Rain\nin Oslo?"},
        {"from": "function_call", "value": call.to_string()},
        {"from": "observation", "value": "{\"mm\":3}"},
        {"from": "gpt", "value": "3", "train": false},
    ]);
    let padded = json!({"name": "weather", "arguments": {"city": "Oslo", "x": null, "day": null}});
    let mut table = plain.clone();
    table[1]["tool_calls"] = Value::Null;
    table[1]["weight"] = Value::Null;
    table[2]["tool_calls"] = json!([{"id": null, "type": "function", "function": padded}]);

    let tools = Tools(vec![weather()]);
    for written in [plain.clone(), openai, sharegpt, table] {
        assert_eq!(as_read(written, &tools).unwrap(), plain);
    }
}

#[test]
fn tools_are_the_same_as_a_string_and_with_a_tables_padding() {
    let mut padded = weather();
    padded["function"]["parameters"]["properties"]["other"] = Value::Null;
    padded["function"]["description"] = Value::Null;
    let as_string = json!([weather()]).to_string();
    for written in [json!([padded]), json!(as_string), json!([weather().to_string()])] {
        assert_eq!(Tools::read(written).unwrap().0, [weather()]);
    }
    assert!(Tools::read(json!("a calculator")).is_err());
}

#[test]
fn thinking_is_kept_apart_from_the_content() {
    let parts = json!([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "4"}]);
    let written = json!([
        {"role": "assistant", "content": parts},
        {"role": "assistant", "content": "4", "reasoning": "hm"},
    ]);
    for message in read(written.as_array().unwrap(), &Tools::default()).unwrap() {
        assert_eq!([reasoning(&message).unwrap(), message.content], ["hm", "4"]);
    }
}

#[test]
fn what_would_be_dropped_is_refused_with_its_place() {
    for (message, cause) in [
        (json!({"role": "asistant", "content": "a"}), "no role `asistant`"),
        (json!({"content": "a"}), "no `role`"),
        (json!({"role": "user", "contents": "a"}), "no `content`"),
        (json!({"role": "user", "content": [{"type": "image", "image": "a.png"}]}), "`image`"),
        (json!({"role": "user", "content": [{"video": "a.mp4"}]}), "`video`"),
        (json!({"role": "user", "content": {"type": "input_audio"}}), "`input_audio`"),
        (
            json!({"role": "tool", "content": [{"type": "image_url", "image_url": {}}]}),
            "`image_url`",
        ),
        (json!({"role": "assistant", "content": "a", "weight": 0.5}), "0 or 1"),
        (json!({"from": "function_call", "value": "weather(Oslo)"}), "tool calls"),
        (
            json!({"from": "function_call", "value": r#"{"name": "f", "arguments": [18446744073709551617]}"#}),
            "64 bits",
        ),
        (json!("a"), "an object"),
    ] {
        let messages = json!([{"role": "user", "content": "q"}, message]);
        let error = as_read(messages, &Tools::default()).unwrap_err();
        assert!(error.starts_with("message 2: ") && error.contains(cause), "{error}");
    }
}
