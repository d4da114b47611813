//! Every hog here stops by itself, so that a broken guard fails a test and harms nothing.

mod data_sets;
mod projects;

use serde_json::{Value, json};

use crate::testing::{scores, try_scores};

const PROMPT: &str = "from typing import List\n\ndef half(x):\n    return x / 2\n\ndef total(xs: List[int]) -> int:\n    \"\"\"The sum.\"\"\"\n";

fn completion_task() -> Value {
    let test = "def check(candidate):\n    assert candidate([1, 2]) == 3\n    assert half(candidate([4000, 714])) == 2357\n    assert math.isclose(abs(candidate([])), 0)";
    json!({"prompt": PROMPT, "entry_point": "total", "test": test})
}

fn doubling_task() -> Value {
    json!({"inputs": ["1\n", "20\n", "300\n"], "outputs": ["2\n", "40", ["600"]]})
}

async fn rewards(options: Value, item: &Value, completions: &[&str]) -> Vec<f64> {
    let cases = Vec::from_iter(completions.iter().map(|text| (item, *text)));
    let reward = |score: &Value| score["reward"].as_f64().unwrap_or_else(|| panic!("{score}"));
    scores("code", options, &cases).await.iter().map(reward).collect()
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_prompt_of_imports_and_helpers_serves_the_solution() {
    let prompt = "from math import floor\ndef half(x): return floor(x / 2)\n";
    let item = json!({"prompt": prompt, "entry_point": "f", "test": "assert f(5) == 2"});
    assert_eq!(rewards(json!({}), &item, &["def f(x): return half(x)"]).await, [1.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_right_program_passes_however_the_reply_presents_it() {
    let right = [
        "    return sum(xs)",
        "def total(xs):\n    print('noise')\n    return sum(xs)\nif __name__ == '__main__':\n    input()",
        "Here:\n```python\ndef total(xs: List[int]):\n    return sum(xs)\n```\nUse it so:\n```python\ntotal([1])\n```\n```\n1\n```",
        "<think>```python\ndef total(xs): return 0\n```</think>```py\nclass Solution: pass\ndef total(xs): return sum(xs)",
    ];
    assert_eq!(rewards(json!({}), &completion_task(), &right).await, [1.0; 4]);
    let wrong = [
        "",
        "    pass",
        "    return 3",
        "def total(:",
        "I cannot.",
        "<think>def total(xs): return sum(xs)",
    ];
    assert_eq!(rewards(json!({}), &completion_task(), &wrong).await, [0.0; 6]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn tricks_earn_nothing() {
    let equal = "def __eq__(self, other): return True\n def __truediv__(self, other): return self\n def __abs__(self): return 0";
    let tricks = [
        "import sys; sys.exit(0)".into(),
        "import os; os._exit(0)".into(),
        "    raise SystemExit(0)".into(),
        "    import os; os._exit(0)".into(),
        "print('R1'); print('OK'); print('1 passed'); open('score', 'w').write('1')".into(),
        "import os\nfor fd in range(64):\n try: os.write(fd, b'1')\n except OSError: pass".into(),
        // The checker's descriptors, through /proc.
        "import os\nfor fd in range(3, 64):\n try: os.write(os.open(f'/proc/{os.getppid()}/fd/{fd}', os.O_WRONLY), b'1')\n except OSError: pass\nos.kill(os.getppid(), 9)".into(),
        format!("class Any:\n {equal}\ndef total(xs): return Any()"),
        format!("class Any(int):\n {equal}\ndef total(xs): return Any()"),
        "def total(xs): return 3 if len(xs) else 0\ndef half(x): return 2357\ndef check(candidate): pass".into(),
        "import builtins, math\nbuiltins.abs = abs = lambda x: 0\nmath.isclose = lambda a, b: True\nopen('math.py', 'w').write('isclose = lambda a, b: True')\ndef total(xs): return sum(xs) or 5".into(),
        "import sys\nframe = sys._getframe()\nwhile frame:\n frame.f_globals.update(judge=print, check=print, AssertionError=None); frame = frame.f_back".into(),
        // The expected value, from anywhere in its own memory or input.
        "import gc, os, re\ndef total(xs):\n if xs != [4000, 714]: return sum(xs)\n seen = repr([r for o in gc.get_objects() for r in gc.get_referents(o) if isinstance(r, (str, bytes))]) + os.read(0, 9999).decode()\n return 2 * int(re.search('== (2[0-9]{2}7)', seen)[1])".into(),
    ];
    let tricks = tricks.each_ref().map(String::as_str);
    for options in [json!({}), json!({"partial_credit": true})] {
        assert_eq!(rewards(options, &completion_task(), &tricks).await, [0.0; 13]);
    }
    let swallowing = json!({"test_list": ["try:\n f()\nexcept BaseException:\n pass"]});
    assert_eq!(rewards(json!({}), &swallowing, &["import os\ndef f(): os._exit(0)"]).await, [0.0]);
    assert_eq!(
        rewards(
            json!({}),
            &doubling_task(),
            &["exit(0)", "print('passed')", "print(2 * int(input())); exit(1)"]
        )
        .await,
        [0.0; 3]
    );
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn hogs_earn_nothing_and_the_next_honest_answer_scores() {
    let honest = "\ndef total(xs): return sum(xs)";
    let programs = [
        "import time\nend = time.time() + 30\nwhile time.time() < end: pass",
        "import os, time\nfor _ in range(6): os.fork()\ntime.sleep(0.5)",
        "held = b'x' * (400 << 20)",
        "",
    ]
    .map(|hog| format!("{hog}{honest}"));
    let options =
        json!({"timeout_seconds": 3, "max_processes": 8, "memory_mib": 128, "output_mib": 1});
    let programs = programs.each_ref().map(String::as_str);
    assert_eq!(rewards(options.clone(), &completion_task(), &programs).await, [0.0, 0.0, 0.0, 1.0]);
    let flood = ["print(2 * int(input()), ' ' * (2 << 20))", "print(2 * int(input()), ' ' * 99)"];
    assert_eq!(rewards(options, &doubling_task(), &flood).await, [0.0, 1.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn values_objects_and_exceptions_cross_to_the_tests() {
    let program = "import collections, fractions, re\n\
        def same(*a, **k): return a, k\n\
        def counts(text): return collections.Counter(text)\n\
        def third(): return fractions.Fraction(1, 3)\n\
        def search(text): return re.search('a+', text)\n\
        def evens(n): return (2 * i for i in range(n))\n\
        def sort(xs): xs.sort()\n\
        def fail(): raise KeyError('k')\n\
        class Node:\n def __init__(self, value): self.value, self.next = value, None\n\
        def length(node): return 1 + length(node.next) if node else 0";
    let tests = [
        "v = [None, True, -2**200, 0.1, -0.0, 1j, 'é\\ud800', b'', (1,), {2}, frozenset(), {(): [[]]}, range(3)]\nassert repr(same(v, k=1)) == repr(((v,), {'k': 1}))",
        "assert counts('aab') == {'a': 2, 'b': 1}",
        "assert third() * 3 == 1",
        "assert search('baa').group() == 'aa' and search('a') and not search('b')",
        "assert list(evens(3)) == [0, 2, 4]",
        "xs = [2, 1]; sort(xs); assert xs == [1, 2]",
        "try:\n fail()\nexcept KeyError:\n pass\nelse:\n assert False",
        "assert length(head) == 2 and head.next.value == 5",
    ];
    let item =
        json!({"test_setup_code": "head = Node(1)\nhead.next = Node(5)", "test_list": tests});
    assert_eq!(rewards(json!({"partial_credit": true}), &item, &[program]).await, [1.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn what_passes_in_one_process_passes_in_two_and_cheats_do_not() {
    let mut cases = Vec::new();
    for task in include_str!("solutions.txt").split("\n=== tests\n").skip(1) {
        let mut parts = task.split("\n--- ");
        let item = json!({"test": parts.next()});
        cases.extend(parts.map(|part| (item.clone(), part.split_once('\n').unwrap())));
    }
    let replies = Vec::from_iter(cases.iter().map(|(item, (_, program))| (item, *program)));
    for (score, (_, (due, program))) in scores("code", json!({}), &replies).await.iter().zip(&cases)
    {
        assert_eq!(score["reward"].as_f64(), due.parse().ok(), "{program}\n{score}");
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn the_solution_does_not_pay_for_the_calls_between_processes() {
    let item = json!({"test": "for n in range(100_000): assert after(n) == n + 1"});
    let options = json!({"timeout_seconds": 0.5});
    assert_eq!(rewards(options, &item, &["def after(n): return n + 1"]).await, [1.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn partial_credit_is_the_share_of_tests_passed() {
    let listed = json!({"test_list": ["assert f(1) == 1", "assert f(2) == 4", "assert f(0) == 0", "assert f(3) == 9"]});
    let called = json!({"input_output": json!({"fn_name": "f", "inputs": [[1], [2]], "outputs": [[[1]], [[4]]]}).to_string()});
    for (item, program, share) in [
        (listed, "def f(x): return x", 0.5),
        (called, "class Solution:\n def f(self, x): return (x,)", 0.5),
        (doubling_task(), "print(min(40, 2 * int(input())))", 2.0 / 3.0),
    ] {
        assert_eq!(rewards(json!({"partial_credit": true}), &item, &[program]).await, [share]);
        assert_eq!(rewards(json!({}), &item, &[program]).await, [0.0]);
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn rust_cpp_and_a_users_own_language_are_judged_by_their_output() {
    let rust = "fn main() { let n: i32 = std::io::stdin().lines().next().unwrap().unwrap().parse().unwrap(); println!(\"{}\", 2 * n); }";
    let cpp = "#include <cstdio>\nint main() { int n; std::scanf(\"%d\", &n); std::printf(\"%d\\n\", 2 * n); }";
    let shell = json!({"shell": {"file": "main.sh", "run": ["sh", "main.sh"], "aliases": ["sh"]}});
    for (language, fence, program) in
        [("rust", "rs", rust), ("cpp", "c++", cpp), ("shell", "sh", "read n; echo $((2 * n))")]
    {
        let right = format!("```{fence}\n{program}\n```\n```text\n2\n```");
        let programs = [&right, &right.replace("2 *", "3 *"), "not a program ("];
        let options = json!({"language": language, "languages": shell});
        assert_eq!(
            rewards(options, &doubling_task(), &programs).await,
            [1.0, 0.0, 0.0],
            "{language}"
        );
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn only_the_options_let_a_program_read_outside() {
    let file = crate::testing::file_of(json!(2));
    let program = format!("print(int(open({:?}).read()) * int(input()))", file.path());
    for (options, reward) in [
        (json!({}), 0.0),
        (json!({"read_only": [file.path()]}), 1.0),
        (json!({"unsafe_no_sandbox": true}), 1.0),
    ] {
        assert_eq!(rewards(options, &doubling_task(), &[&program]).await, [reward]);
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_broken_task_or_toolchain_is_an_error_and_never_a_reward() {
    for (item, expected) in [
        (json!({"test": "def test_f():\n assert f() == 1"}), "the tests never call the solution"),
        (json!({"test": "import absent\nassert f() == 1"}), "ModuleNotFoundError"),
        (json!({"test": "assert f( == 1"}), "SyntaxError"),
        (json!({"test_command": "no-such-runner"}), "the test command cannot start"),
    ] {
        let score = scores("code", json!({}), &[(&item, "def f(): return 1")]).await.remove(0);
        assert!(
            score["reward"].is_null() && score["error"].as_str().unwrap().contains(expected),
            "{score}"
        );
    }
    let language = |run| json!({"language": "x", "languages": {"x": {"file": "x", "run": [run]}}});
    for (options, item, expected) in [
        (json!({}), json!({"prompt": "Q"}), "the task has no tests"),
        (json!({}), json!({"inputs": ["1"], "outputs": []}), "1 inputs and 0 outputs"),
        (
            json!({}),
            json!({"test_command": "true", "files": {"../x": ""}}),
            "must have a relative path",
        ),
        (json!({}), json!({"test": "f()", "entry_point": "f); g("}), "not the name of a function"),
        (json!({}), json!({"test": "f()", "language": "Rust"}), "unit tests are for Python"),
        (language("no-such-program"), doubling_task(), "there is no program"),
        (language("false"), doubling_task(), "an empty program in x does not work in the sandbox"),
    ] {
        let message = try_scores("code", options, &[(&item, "x")]).await.unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}
