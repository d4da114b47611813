"""What an agent is told of the model that it plays with."""

from typing import Protocol


class LLM(Protocol):
    """The second argument of `play(item, llm)`: an OpenAI-compatible endpoint, for one episode."""

    @property
    def base_url(self) -> str: ...

    @property
    def api_key(self) -> str:
        """It stops working when the episode ends."""

    @property
    def model(self) -> str:
        """The policy. What it writes is trained on."""

    @property
    def unrecorded_model(self) -> str:
        """The same weights, but what they write is not trained on. For an opponent."""

    @property
    def untrained_model(self) -> str:
        """The weights before training, for a judge or a simulated user."""

    @property
    def seed(self) -> int:
        """The same for all the episodes of a group."""

    @property
    def is_training(self) -> bool:
        """False on a held-out item."""
