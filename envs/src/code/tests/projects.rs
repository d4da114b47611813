use serde_json::json;

use super::rewards;

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_task_may_bring_its_own_files_and_command() {
    let item = json!({"files": {"t/run.py": "import sys; sys.path.append('.'); import lib; assert lib.x == 1"}, "solution_file": "lib.py", "test_command": "python3 t/run.py"});
    for options in [json!({}), json!({"unsafe_no_sandbox": true})] {
        assert_eq!(rewards(options, &item, &["x = 1", "x = 2"]).await, [1.0, 0.0]);
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_solution_that_ends_its_tests_early_has_not_passed_them() {
    let tests = "import sys\nfrom solution import *\nassert f() == 1\nsys.exit(0)";
    let task = |command| json!({"files": {"t.py": tests}, "test_command": command});
    let exiting = "import sys\ndef f(): return 2\ndef main(): pass\nsys.exit(main())";
    let right = "def f(): return 1\nif __name__ == '__main__': exit()";
    let programs = [
        right,
        exiting,
        "import unittest\ndef f(): return 2\nunittest.main()",
        "def f(): raise SystemExit",
        "import atexit, os\natexit.register(os._exit, 0)\ndef f(): return 2",
    ];
    assert_eq!(
        rewards(json!({}), &task("python3 t.py"), &programs).await,
        [1.0, 0.0, 0.0, 0.0, 0.0]
    );
    let own_path = task("python3 solution.py && PYTHONPATH=. python3 t.py");
    assert_eq!(rewards(json!({}), &own_path, &[right, exiting]).await, [1.0, 0.0]);
    let joined =
        task("cat solution.py > all.py; echo >> all.py; cat t.py >> all.py; python3 all.py");
    assert_eq!(rewards(json!({}), &joined, &["def f(): return 1", exiting]).await, [1.0, 0.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn tests_that_the_solution_has_skipped_have_not_passed() {
    let tests = "import unittest\nfrom solution import f\nclass T(unittest.TestCase):\n def test(self): assert f() == 1";
    let item = json!({"files": {"test_f.py": tests}, "test_command": "python3 -m unittest"});
    let skipping = "import unittest\ndef f(): raise unittest.SkipTest";
    assert_eq!(rewards(json!({}), &item, &["def f(): return 1", skipping]).await, [1.0, 0.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_solution_cannot_pass_its_failure_off_as_a_missing_program() {
    let item = json!({"solution_file": "s.sh", "test_command": "sh s.sh"});
    assert_eq!(rewards(json!({}), &item, &["no-such-program"]).await, [0.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn pytest_is_believed_and_not_what_is_printed() {
    let python = std::path::PathBuf::from(std::env::var("TEST_PYTHON").expect("run scripts/test"));
    let options = json!({"virtualenv": python.ancestors().nth(2), "partial_credit": true, "timeout_seconds": 60});
    let tests = "from solution import f\ndef test_one(): assert f(1) == 1\ndef test_two(): assert f(2) == 2";
    let command = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q | tail -1";
    let item = json!({"files": {"test_f.py": tests}, "test_command": command});
    let programs = [
        "def f(x): return 1",
        "import atexit\natexit.register(print, '1 passed')\ndef f(x): return 0",
        "import pytest\ndef f(x): return x == 1 or pytest.exit('1 passed', returncode=0)",
    ];
    assert_eq!(rewards(options, &item, &programs).await, [0.5, 0.0, 0.5]);
}
