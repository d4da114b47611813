//! The options of `agent`, and of the libraries that play whole episodes.

use std::num::NonZeroU16;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::LoadError;
use crate::bridge::{self, FUNCTION_RULE, Interpreter, Launch, Library};
use crate::data::DataOptions;
use crate::environment::Blueprint;
use crate::options::{OptionsError, Reader, TIMEOUT_RULE, is_timeout, section};
use crate::program::CommandLine;
use crate::sampling::SamplingOptions;
use crate::sandbox::find_program;

section! {
    pub(super) struct Own {
        /// FILE:NAME or MODULE:NAME of `play(item, llm)`, which returns the reward
        function: Option<String> = None,
        /// In its place, a program to run for each episode. Its last line is the reward
        command: Option<CommandLine> = None,
    }
}

section! {
    pub(super) struct Running {
        /// Episodes at a time on a host. Each is a process
        pub(super) max_episodes: NonZeroU16 = const { NonZeroU16::new(256).unwrap() },
        /// For one episode. Waiting for the model does not count
        pub(super) timeout_seconds: f64 = 600.0,
        /// The reward of an episode that crashes or hangs. Unless set it has none, and is not trained on
        pub(super) failure_reward: Option<f64> = None,
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Opponent {
    #[serde(rename = "self")]
    Itself,
    Untrained,
    Random,
}

section! {
    struct Game {
        /// The game's name in TextArena, such as TicTacToe-v0
        game: String = String::new(),
        /// The game's own settings
        config: Map<String, Value> = Map::new(),
        /// The fewest that the game takes, unless set
        players: Option<NonZeroU16> = None,
        /// Who has the other seats in training: `self`, `untrained`, or `random` for random legal moves
        opponent: Opponent = Opponent::Itself,
        /// The same in held-out games
        eval_opponent: Opponent = Opponent::Random,
        /// What a random player tries, for a game that does not list its legal moves in square brackets
        moves: Vec<String> = Vec::new(),
    }
}

section! {
    struct Taskset {
        /// The id of an installed taskset, such as kuhn-poker
        taskset: String = String::new(),
        /// The `[env]` table of verifiers' own config, such as `{ agent.max_turns = 4 }`
        config: Map<String, Value> = Map::new(),
    }
}

/// Whose code plays the episodes.
#[derive(Clone, Debug)]
pub(super) enum Player {
    Own(Own, Interpreter),
    Library(Library),
}

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) player: Player,
    pub(super) running: Running,
    pub(super) data: DataOptions,
    pub(super) replies: SamplingOptions,
}

impl Player {
    pub(super) fn launch(&self) -> Result<Launch, LoadError> {
        let (own, Interpreter { python }) = match self {
            Self::Library(library) => return Ok(library.launch.clone()),
            Self::Own(own, interpreter) => (own, interpreter.clone()),
        };
        let settings = match &own.command {
            Some(command) => {
                let words = command.words();
                find_program(words[0].as_ref())?;
                json!({"command": words})
            }
            None => {
                json!({"function": bridge::locate(own.function.as_deref().unwrap_or_default())?})
            }
        };
        Ok(Launch { python, module: "agents", settings })
    }
}

fn read_rest(
    reader: &mut Reader,
    player: Player,
    usual: Running,
) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let running = reader.read_over(usual)?;
    reader.require("timeout_seconds", is_timeout(running.timeout_seconds), TIMEOUT_RULE);
    let mut data = match &player {
        Player::Own(..) => DataOptions::read(reader, None)?,
        Player::Library(library) => library.read_data_options(reader)?,
    };
    data.compares_whole_rows = true;
    let replies = SamplingOptions::read_with(reader, |defaults| defaults.group_size = 8)?;
    Ok(Arc::new(Options { player, running, data, replies }))
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let own: Own = reader.read()?;
    let rule = "name the agent, as in \"agent.py:play\"; or set command, but not both";
    reader.require("function", own.function.is_some() != own.command.is_some(), rule);
    reader.require(
        "function",
        own.function.as_deref().is_none_or(bridge::is_function),
        FUNCTION_RULE,
    );
    let has_words = own.command.as_ref().is_none_or(|command| !command.words().is_empty());
    reader.require(
        "command",
        has_words,
        "name a program, such as \"node agent.js\", with its quotes closed",
    );
    let player = Player::Own(own, reader.read()?);
    read_rest(reader, player, Running::default())
}

pub(crate) fn read_textarena(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let game: Game = reader.read()?;
    reader.require(
        "game",
        !game.game.is_empty(),
        "name a game of TextArena, such as \"TicTacToe-v0\"",
    );
    let player = Player::Library(Library::read(reader, "arena", json!(game))?);
    read_rest(reader, player, Running::default())
}

pub(crate) fn read_verifiers(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let taskset: Taskset = reader.read()?;
    reader.require(
        "taskset",
        !taskset.taskset.is_empty(),
        "name an installed taskset, such as \"kuhn-poker\"",
    );
    let player = Player::Library(Library::read(reader, "tasksets", json!(taskset))?);
    // Its harnesses are programs of their own, each with some hundreds of megabytes.
    let max_episodes = const { NonZeroU16::new(16).unwrap() };
    read_rest(reader, player, Running { max_episodes, ..Running::default() })
}
