//! Python as a tool: the policy writes a program, and sees what it printed.

use std::num::NonZeroU32;
use std::path::PathBuf;

use rollcage_proto::thinking::after_thinking;
use rollcage_proto::v1::ChatMessage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::extract;
use crate::LoadError;
use crate::code::POOLS;
use crate::messages::message;
use crate::options::{OptionsError, Reader, section};
use crate::reply::blocks;
use crate::sandbox::{Ending, Job, Sandbox, Toolchain, on_a_core};
use crate::tasks::Tool;

/// Of each call's output. The policy is told when there was more.
const MAX_SHOWN_CHARS: usize = 2000;
const MAX_CALLS_A_TURN: usize = 4;
/// Runs standard input as a notebook would, showing the value of a last expression.
const NOTEBOOK: &str = "\
import ast, sys, traceback
source = sys.stdin.read()
fit_pools(source)
sys.modules['__main__'] = type(sys)('__main__')
try:
    cell, names = ast.parse(source, 'program'), vars(sys.modules['__main__'])
    last = [cell.body.pop()] if cell.body and isinstance(cell.body[-1], ast.Expr) else []
    exec(compile(cell, 'program', 'exec'), names)
    if last: exec(compile(ast.Interactive(last), 'program', 'single'), names)
except Exception as error:
    print(traceback.format_exception_only(error)[-1])
";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Convention {
    /// A fenced block, answered by a user's message. It works with any chat template.
    CodeBlock,
    /// A call in the model's own format, answered by a tool's message.
    ToolCall,
}

section! {
    struct Own {
        /// Lets the policy run Python, by writing a "code_block" or a "tool_call"
        python_tool: Option<Convention> = None,
        /// Turns in an episode that may call the tool
        max_tool_calls: NonZeroU32 = const { NonZeroU32::new(4).unwrap() },
        /// Use this virtualenv's Python and packages, read-only
        virtualenv: Option<PathBuf> = None,
    }
}

#[derive(Debug)]
pub(super) struct ToolOptions {
    own: Own,
    sandbox: Sandbox,
}

impl ToolOptions {
    pub(super) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        Ok(Self { own: reader.read()?, sandbox: Sandbox::read(reader)? })
    }

    pub(super) fn load(&self) -> Result<Option<PythonTool>, LoadError> {
        let Some(convention) = self.own.python_tool else { return Ok(None) };
        let sandbox = self.sandbox.start()?;
        let python = Toolchain::python(self.own.virtualenv.as_deref())?;
        let job = sandbox.job(&python).with_arguments(["-c", &format!("{POOLS}{NOTEBOOK}")]);
        sandbox.require_success(&job, "Python")?;
        Ok(Some(PythonTool { convention, max_calls: self.own.max_tool_calls.get(), sandbox, job }))
    }
}

pub(super) struct PythonTool {
    convention: Convention,
    max_calls: u32,
    sandbox: Sandbox,
    job: Job,
}

/// The program in one `<tool_call>`, or what to tell the policy about it.
fn called_program(call: &str) -> Result<String, String> {
    let call: Value =
        serde_json::from_str(call).map_err(|error| format!("The call is not JSON: {error}"))?;
    let code = call["arguments"]["code"].as_str().filter(|_| call["name"] == "python");
    Ok(code.ok_or("The only tool is `python`, whose argument is `code`.")?.to_owned())
}

impl PythonTool {
    pub(super) fn instructions(&self) -> &'static str {
        match self.convention {
            Convention::CodeBlock => {
                " To compute something, end your message with a ```python block. You will be shown what it prints. Each block runs afresh."
            }
            Convention::ToolCall => "",
        }
    }

    fn programs(&self, reply: &str) -> Vec<Result<String, String>> {
        match self.convention {
            Convention::CodeBlock => {
                let last = blocks(reply)
                    .into_iter()
                    .rfind(|block| matches!(&block.language[..], "python" | "py"));
                // A final answer after the block ends the episode.
                Vec::from_iter(
                    last.filter(|block| extract::marked(block.rest).is_none())
                        .map(|block| Ok(block.code)),
                )
            }
            Convention::ToolCall => {
                let calls = reply
                    .split("<tool_call>")
                    .skip(1)
                    .filter_map(|rest| rest.split_once("</tool_call>"));
                calls.take(MAX_CALLS_A_TURN).map(|(call, _)| called_program(call)).collect()
            }
        }
    }

    async fn run(&self, program: String) -> Result<String, String> {
        let (sandbox, job) = (self.sandbox.clone(), self.job.clone());
        let outcome = on_a_core(move || sandbox.run(&job, program.as_bytes())).await?;
        let printed = String::from_utf8_lossy(&outcome.stdout);
        // Output that spelt a control token would be tokenised as one.
        let mut shown =
            String::from_iter(printed.trim().chars().take(MAX_SHOWN_CHARS)).replace("<|", "< |");
        if printed.trim().chars().nth(MAX_SHOWN_CHARS).is_some() {
            shown += "\n(The rest is not shown.)";
        }
        match outcome.ending {
            Ending::Exited(0) if shown.is_empty() => shown += "(It printed nothing.)",
            Ending::Exited(0) => {}
            ending => shown += &format!("\n(The program {ending}.)"),
        }
        Ok(shown.trim_start().to_owned())
    }
}

#[tonic::async_trait]
impl Tool for PythonTool {
    fn declaration(&self) -> Option<Value> {
        let parameters = json!({"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]});
        let description = "Runs a Python program afresh, and returns what it prints.";
        let function =
            json!({"name": "python", "description": description, "parameters": parameters});
        (self.convention == Convention::ToolCall)
            .then(|| json!({"type": "function", "function": function}))
    }

    fn max_calls(&self) -> u32 {
        self.max_calls
    }

    async fn answer(&self, reply: &str) -> Result<Vec<ChatMessage>, String> {
        let mut results = Vec::new();
        for program in self.programs(after_thinking(reply)) {
            let output = match program {
                Ok(program) => self.run(program).await?,
                Err(complaint) => complaint,
            };
            results.push(match self.convention {
                Convention::CodeBlock => message("user", format!("```output\n{output}\n```")),
                Convention::ToolCall => message("tool", output),
            });
        }
        Ok(results)
    }
}
