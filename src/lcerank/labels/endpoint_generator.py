"""Query generation with a model behind an OpenAI-compatible endpoint."""

from collections.abc import Sequence

from lcerank.errors import InputError
from lcerank.labels.chat_client import ChatClient

# OPENAI_API_KEY is not read, because one service's key must not be sent to an arbitrary URL.
_KEY_VARIABLE = "LCERANK_WRITER_KEY"


class EndpointQueryGenerator:
    prompt = (
        "The user's message is part of a document. Write one question that a person who has not seen the document "
        "might type into a search engine, and that this part answers. Use the document's language, and name the "
        "subject. Reply with the question alone."
    )

    def __init__(self, url: str, model: str | None) -> None:
        if model is None:
            raise InputError("--writer requires --writer-model, the endpoint's name for the model.")
        self.model = model
        self._client = ChatClient(url, model, _KEY_VARIABLE, "--writer")

    def close(self) -> None:
        self._client.close()

    def generate_queries(self, excerpts: Sequence[str]) -> list[str]:
        """Return a query for each excerpt: the last line of the response, or "" if there was none."""
        responses = self._client.complete_prompts(self.prompt, excerpts)
        return [response.splitlines()[-1].strip(' "“”*') if response else "" for response in responses]
