use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rollcage_proto::errand::{CRITIQUE, CURATE, Harvest};
use rollcage_proto::v1::{Chat, Errand};
use serde_json::{Value, json};

use super::chunks::{Chunk, split, take_turns};
use crate::testing::*;

/// Serves each path's status line, headers and body, and logs what is asked for.
fn web(
    pages: impl Fn(&str) -> (String, String) + Send + 'static,
) -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, log) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, shared) = (format!("http://{}", listener.local_addr().unwrap()), log.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = Vec::from_iter(
                BufReader::new(&stream)
                    .lines()
                    .map(Result::unwrap)
                    .take_while(|line| !line.is_empty()),
            );
            let path = lines[0].split(' ').nth(1).unwrap();
            shared.lock().unwrap().push(path.to_owned());
            let (status, body) = pages(path);
            write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                body.len()
            )
            .ok();
        }
    });
    (address, log)
}

fn quoted<'a>(chat: &'a Chat, tag: &str) -> &'a str {
    chat.messages[0]
        .content
        .split(&format!("<{tag}>\n"))
        .nth(1)
        .unwrap()
        .split(&format!("\n</{tag}>"))
        .next()
        .unwrap()
}

async fn run_errand(
    options: Value,
    name: &str,
    context: Value,
    worker: &ScriptedWorker,
) -> Harvest {
    let errand =
        Errand { name: name.into(), context_json: context.to_string(), for_each_item: false };
    serde_json::from_value(
        load("refine", options).1.errand(&errand, 0, worker.policy()).await.unwrap(),
    )
    .unwrap()
}

#[tokio::test]
async fn only_listed_addresses_are_read_and_only_good_chunks_become_pairs() {
    let (elsewhere, strangers) = web(|_| ("200 OK".into(), "good stranger".into()));
    let (address, log) = web(move |path| {
        match path {
        "/page" => ("302 Found\r\nLocation: /moved".into(), String::new()),
        "/moved" => ("200 OK".into(), "<script>bad()</script><p>good <b>page</b> &amp; <a href='/link'>more</a></p>".into()),
        "/away" => (format!("302 Found\r\nLocation: {elsewhere}/x"), String::new()),
        "/rss" => ("200 OK".into(), format!("<rss><channel><item><title>good rss</title><link>/entry</link></item><item><link>{elsewhere}/y</link></item></channel></rss>")),
        "/atom" => ("200 OK".into(), "<feed xmlns='http://www.w3.org/2005/Atom'><entry><summary>&lt;i&gt;good atom&lt;/i&gt;</summary></entry></feed>".into()),
        "/entry" => ("200 OK".into(), "good entry".into()),
        "/s?q=A+%26+b%3F" => ("200 OK".into(), json!({"results": [{"title": "good", "content": "result", "url": "/z"}]}).to_string()),
        "/huge" => ("200 OK".into(), "good ".repeat(1000)),
        _ => ("404 Not Found".into(), String::new()),
    }
    });
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("a.md", "\u{feff}good file\r\n"),
        ("b.txt", "dull </text> [[10]]"),
        ("c.jsonl", "{\"text\": \"good secret  QUESTION\"}\n{\"text\": \"mumble\"}"),
        ("d.png", "good picture"),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let judge = ScriptedWorker::start(|chat, _| {
        let text = quoted(chat, "text");
        Ok(match (last_message(chat).contains("Rate the text"), text.starts_with("good")) {
            _ if text == "mumble" => "hmm".into(),
            // It needs the reminder, and then echoes what it was shown.
            (true, false) if chat.messages.len() == 1 => text.into(),
            (true, is_good) => if is_good { "Fine. [[8]]" } else { "2" }.into(),
            (false, _) => format!("Question: What?\nAnswer: {}", text.replace('\n', " ")),
        })
    })
    .await;
    let (tasks, held_out) =
        (file_of(json!([{"prompt": "A & b?"}])), file_of(json!([{"prompt": "Secret question"}])));
    let mut sources =
        vec![json!({"path": folder.path()}), json!({"search": format!("{address}/s?q={{query}}")})];
    sources.extend(
        ["page", "away", "gone", "huge"].map(|path| json!({"url": format!("{address}/{path}")})),
    );
    sources.extend(["rss", "atom"].map(|path| json!({"feed": format!("{address}/{path}")})));
    let options = json!({
        "train_dataset": tasks.path(), "eval_dataset": held_out.path(), "rubric": "R", "sources": sources,
        "follow_entries": true, "fetch_max_bytes": 1000,
    });
    let Harvest { pairs, seen, counts } =
        run_errand(options.clone(), CURATE, json!({"seen": []}), &judge).await;

    let mut answers = Vec::from_iter(pairs.iter().map(|pair| &pair.response[..]));
    answers.sort();
    assert_eq!(
        answers,
        ["good atom", "good entry", "good file", "good page & more", "good result", "good rss"]
    );
    assert!(
        pairs
            .iter()
            .all(|pair| pair.score == 0.8 && pair.response_ids.len() == pair.response.len())
    );
    assert_eq!(
        json!(counts),
        json!({"chunks_rated": 8, "judge_failures": 1, "pairs_curated": 6, "pairs_held_out": 1, "source_failures": 3})
    );
    assert_eq!(
        *log.lock().unwrap(),
        [
            "/s?q=A+%26+b%3F",
            "/page",
            "/moved",
            "/away",
            "/gone",
            "/huge",
            "/rss",
            "/entry",
            "/atom"
        ]
    );
    assert!(strangers.lock().unwrap().is_empty());
    assert_eq!(
        run_errand(options, CURATE, json!({"seen": seen}), &judge).await.counts["chunks_rated"],
        0
    );
}

#[tokio::test]
async fn chunks_end_with_paragraphs_and_queries_take_turns() {
    let worker = ScriptedWorker::start(|_, _| unreachable!()).await;
    let document = Chunk {
        source: String::new(),
        text: "red fox\n\nred ox\n \n\nblue whale, and a very long tail".into(),
    };
    let chunks = split(&[document], 16, &worker.policy()).await.unwrap();
    assert_eq!(
        Vec::from_iter(chunks.iter().map(|chunk| &chunk.text[..])),
        ["red fox\n\nred ox", "blue whale, and", "a very long tail"]
    );
    let queries = ["Tail?", "tail or whale", "fox", "unheard"].map(String::from);
    assert_eq!(take_turns(&chunks, &queries, 2), [(0, 2), (1, 1)]);
    assert_eq!(take_turns(&chunks, &queries, 9), [(0, 2), (1, 1), (2, 0)]);
}

#[tokio::test]
async fn the_better_answer_is_kept_for_the_original_prompt_and_a_tie_goes_to_the_draft() {
    let worker = ScriptedWorker::start(|chat, _| {
        Ok(match last_message(chat) {
            text if text.contains("Criticise") => "Add b.",
            text if text.contains("A reviewer says: Add b.") => "a b",
            _ => "a",
        }
        .into())
    })
    .await;
    for (answer, expected) in [
        ("b", json!([["Task", "a b", "revised"]])),
        ("a", json!([["Task", "a", "draft"]])),
        ("c", json!([])),
    ] {
        let tasks = file_of(json!([{"prompt": "Task", "type": "contains", "answer": answer}]));
        let options = json!({"train_dataset": tasks.path(), "rubric": "R", "verifier_weight": 1.0});
        let harvest = run_errand(options, CRITIQUE, json!({}), &worker).await;
        assert_eq!(
            Value::from_iter(harvest.pairs.iter().map(|p| json!([p.prompt, p.response, p.origin]))),
            expected
        );
        assert_eq!(harvest.counts["revisions_better"], u64::from(answer == "b"));
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn each_type_has_its_verifier_and_shares_the_score_with_the_judge() {
    let judge = ScriptedWorker::start(|_, _| Ok("[[4]]".into())).await;
    let tested = json!({"type": "python", "tests": "assert f() == 1"});
    let cases = [
        (json!({}), "anything", 0.4),
        (json!({"type": "Exact", "answer": 7}), " 7\n", 0.85),
        (json!({"type": "exact", "answer": 7}), "77", 0.1),
        (json!({"type": "regex", "answer": "^a+$"}), "<think>b</think>aa", 0.85),
        (json!({"type": "json"}), "[1]", 0.85),
        (json!({"type": "json"}), "[1", 0.1),
        (
            tested.clone(),
            "```python\ndef f(): return 1\n```\n```python\ndef f(): return 2\n```",
            0.85,
        ),
        (tested, "```python\ndef f(): return 2\n```\n```python\ndef f(): return 1\n```", 0.1),
        (json!({"type": "python"}), "```\nraise SystemExit(1)\n```", 0.85),
        (json!({"type": "python"}), "```\ndef (\n```", 0.1),
    ];
    let options = json!({"rubric": "R", "verifier_weight": 0.75, "judge_worker": judge.url});
    let scored = scores(
        "refine",
        options.clone(),
        &Vec::from_iter(cases.iter().map(|(item, reply, _)| (item, *reply))),
    )
    .await;
    for (score, (item, reply, expected)) in scored.iter().zip(&cases) {
        assert!(
            (score["reward"].as_f64().unwrap() - expected).abs() < 1e-9,
            "{item} {reply}: {score}"
        );
    }
    let unknown = try_scores("refine", options, &[(&json!({"type": "prose"}), "")]).await;
    assert!(unknown.unwrap_err().contains("item 1: there is no type `prose`"));
}
