"""A game of TextArena. The policy learns in one seat, which changes from item to item."""

import contextlib
import copy
import difflib
import http.client
import json
import random
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from .agents import LLM, serve_function
from .channel import Channel, Refusal
from .library import confine, send_rows, wanted

MAX_MOVES = 2000
MAX_PLAYERS = 15
# Of random moves in the policy's seat, for each held-out item.
BASELINE_GAMES = 4
# Of random moves, to see whether a random player always finds one.
TRIAL_GAMES = 8

# Given the game and what has happened since its last move, it gives its next.
Player = Callable[[Any, str], str]


class NoLegalMove(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "this game shows no legal move for a random player; list the candidates, as in "
            'moves = ["[0]", "[1]"], or set eval_opponent = "untrained"'
        )


class Model:
    """A seat as one growing conversation, so that each move is sampled after the ids of the last."""

    def __init__(self, llm: LLM, model: str) -> None:
        self.llm = llm
        self.model = model
        self.messages: list[dict[str, str]] = []

    def __call__(self, game: Any, news: str) -> str:
        self.messages.append({"role": "user", "content": news})
        url = urlsplit(self.llm.base_url)
        connection = http.client.HTTPConnection(url.netloc)
        body = json.dumps({"model": self.model, "messages": self.messages})
        connection.request("POST", f"{url.path}/chat/completions", body, {"api-key": self.llm.api_key})
        answer = json.load(connection.getresponse())
        connection.close()
        if "error" in answer:
            # A player that has talked its tokens away makes no move, and the game says what that costs.
            if answer["error"]["code"] == "context_length_exceeded" and len(self.messages) > 1:
                return ""
            raise Refusal(answer["error"]["message"])
        reply: str = answer["choices"][0]["message"]["content"] or ""
        self.messages.append({"role": "assistant", "content": reply})
        return reply.rpartition("</think>")[2]


class RandomPlayer:
    """Tries the candidates on a copy of the game, in a random order, until one is legal."""

    def __init__(self, moves: list[str], seed: str) -> None:
        self.moves = moves
        self.random = random.Random(seed)

    def __call__(self, game: Any, news: str) -> str:
        candidates = list(self.moves) or sorted(set(re.findall(r"\[[^\[\]\n]+\]", news)))
        self.random.shuffle(candidates)
        for move in candidates:
            if is_legal(game, move):
                return move
        raise NoLegalMove


def is_legal(game: Any, move: str) -> bool:
    luck = random.getstate()
    trial = copy.deepcopy(game)
    seat = trial.state.current_player_id
    trial.step(move)
    random.setstate(luck)
    return not getattr(trial.state, "error_count", 0) and not trial.state.game_info[seat]["invalid_move"]


class Arena:
    def __init__(self, channel: Channel) -> None:
        confine(channel)
        import textarena
        from textarena.envs.registration import ENV_REGISTRY

        self.library = textarena
        self.settings = channel.settings
        name = self.settings["game"]
        known = [it for it in (name, f"{name}-v0") if it in ENV_REGISTRY]
        if not known:
            nearest = ", ".join(difflib.get_close_matches(name, ENV_REGISTRY, n=5, cutoff=0))
            raise Refusal(f"TextArena has no game `{name}`; the nearest are {nearest}")
        self.name = known[0]
        self.players: int = self.settings["players"] or self.fewest_players()
        meets_random = self.players > 1 and self.settings["eval_opponent"] == "random"
        self.has_baseline = meets_random or (self.players == 1 and self.lists_its_moves())

    def new_game(self, players: int, seed: int) -> Any:
        game = self.library.make(self.name, **self.settings["config"])
        game.reset(num_players=players, seed=seed)
        return game

    def fewest_players(self) -> int:
        for players in range(1, MAX_PLAYERS):
            try:
                self.new_game(players, seed=0)
                return players
            except (AssertionError, ValueError):
                continue
        self.new_game(MAX_PLAYERS, seed=0)
        return MAX_PLAYERS

    def news(self, game: Any) -> tuple[int, str]:
        """Whose move it is, and what that player has not been told yet. The wrappers would repeat all."""
        while isinstance(game, self.library.Wrapper):
            game = game.env
        seat, observations = game.get_observation()
        lines = []
        for sender, text, kind in observations:
            if kind is not self.library.ObservationType.PLAYER_ACTION:
                lines.append(text)
            elif sender != seat:
                lines.append(f"{game.state.role_mapping.get(sender, f'Player {sender}')}: {text}")
        return seat, "\n".join(lines)

    def play_out(self, seed: int, players: list[Player], seat: int) -> dict[str, float]:
        game = self.new_game(self.players, seed)
        for _ in range(MAX_MOVES):
            mover, news = self.news(game)
            is_over, _ = game.step(players[mover](game, news))
            if is_over:
                break
        else:
            raise Refusal(f"the game had not ended after {MAX_MOVES} moves")
        rewards, about = game.close()
        reward = float(rewards[seat])
        others = [other for place, other in rewards.items() if place != seat]
        return {
            "reward": reward,
            "win_rate": reward > max(others) if others else reward >= 1,
            "draw_rate": bool(others) and reward == max(others),
            "invalid_move_rate": about[seat]["invalid_move"],
        }

    def random_players(self, seed: str) -> list[Player]:
        return [RandomPlayer(self.settings["moves"], f"{seed}/{seat}") for seat in range(self.players)]

    def lists_its_moves(self) -> bool:
        try:
            for seed in range(TRIAL_GAMES):
                self.play_out(seed, self.random_players(f"trial/{seed}"), seat=0)
        except NoLegalMove:
            return False
        return True

    def random_win_rate(self, seed: int, seat: int) -> float:
        wins = 0.0
        for number in range(BASELINE_GAMES):
            # A player that runs out of moves has not won.
            with contextlib.suppress(NoLegalMove):
                players = self.random_players(f"{seed}/baseline/{number}")
                wins += self.play_out(seed, players, seat)["win_rate"]
        return wins / BASELINE_GAMES

    def play(self, item: dict[str, Any], llm: LLM) -> dict[str, Any]:
        seed, seat = item["seed"], item["seat"]
        opponent = self.settings["opponent" if llm.is_training else "eval_opponent"]
        players = self.random_players(str(llm.seed))
        if opponent != "random":
            model = llm.unrecorded_model if opponent == "self" else llm.untrained_model
            players = [Model(llm, model) for _ in players]
        players[seat] = Model(llm, llm.model)
        metrics = self.play_out(seed, players, seat)
        if not llm.is_training and self.has_baseline:
            metrics["random_win_rate"] = self.random_win_rate(seed, seat)
        return {"reward": metrics.pop("reward"), "metrics": metrics}


def rows(channel: Channel) -> None:
    arena = Arena(channel)
    if arena.players > 1 and "random" in (arena.settings["opponent"], arena.settings["eval_opponent"]):
        if not arena.lists_its_moves():
            raise NoLegalMove
    send_rows(channel, ({"seed": seed, "seat": seed % arena.players} for seed in range(wanted(channel))))


def serve(channel: Channel) -> None:
    arena = Arena(channel)
    # The game's own module is imported once, here.
    arena.new_game(arena.players, seed=0)
    serve_function(channel, arena.play)
