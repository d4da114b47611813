"""Two Atropos environments, written as its users write them. Nothing here knows of Rollcage.

usage: python environments.py digits|capitals serve [Atropos's flags]
"""

import sys

from atroposlib.envs.base import BaseEnv, BaseEnvConfig
from atroposlib.envs.server_handling.server_baseline import APIServerConfig
from atroposlib.utils.tokenize_for_trainer import tokenize_for_trainer


def share(text, is_wanted):
    return sum(c.isascii() and is_wanted(c) for c in text) / max(len(text), 1)


class Common(BaseEnv):
    async def setup(self):
        pass

    async def evaluate(self, *args, **kwargs):
        pass

    async def get_next_item(self):
        # A tiny random model tells two prompts apart only if they differ in most of their tokens.
        return [{"role": "user", "content": self.example * 3}]


class Digits(Common):
    """Tokenises the reply's text again, so it sends no log-probabilities."""

    name = "digits"
    example = "0123456789"

    @classmethod
    def config_init(cls):
        config = BaseEnvConfig(group_size=8, use_wandb=False, include_messages=True)
        return config, [APIServerConfig(api_key="x")]

    async def collect_trajectories(self, item):
        reply = await self.server.chat_completion(
            messages=item, n=self.config.group_size, max_tokens=4, temperature=1.0)
        group = {"tokens": [], "masks": [], "scores": [], "messages": []}
        for choice in reply.choices:
            chat = [*item, {"role": "assistant", "content": choice.message.content}]
            for key, value in tokenize_for_trainer(self.tokenizer, chat, True).items():
                group[key].append(value)
            group["scores"].append(share(choice.message.content, str.isdigit))
        return group, []


class Capitals(Common):
    """Sends the sampler's own ids and log-probabilities. It keeps Atropos's default servers."""

    name = "capitals"
    example = "ABCDEFGHIJ"

    async def collect_trajectories(self, item):
        async with self.server.managed_server(tokenizer=self.tokenizer) as managed:
            reply = await managed.chat_completion(
                messages=item, n=self.config.group_size, max_tokens=4, temperature=1.0)
            nodes = managed.get_state()["nodes"]
        return {
            "tokens": [node.tokens for node in nodes],
            "masks": [node.masked_tokens for node in nodes],
            "inference_logprobs": [node.logprobs for node in nodes],
            "scores": [share(choice.message.content, str.isupper) for choice in reply.choices],
        }, []


if __name__ == "__main__":
    {"digits": Digits, "capitals": Capitals}[sys.argv.pop(1)].cli()
