"""Models that answer at once, so that only the framework and its handler take time."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.llms.callbacks import llm_completion_callback


def _counts(output_tokens):
    usage = {"input_tokens": 100, "output_tokens": output_tokens}
    usage["total_tokens"] = 100 + output_tokens
    return {"usage_metadata": usage, "response_metadata": {"model_name": "instant"}}


class InstantChat(BaseChatModel):
    model: str = "instant"

    @property
    def _llm_type(self):
        return "instant"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=AIMessage("Done.", **_counts(20)))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return self._generate(messages)


class InstantLLM(CustomLLM):
    @property
    def metadata(self):
        return LLMMetadata(model_name="instant")

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        return CompletionResponse(text="Done.", raw={"model": "instant", "usage": usage})

    def stream_complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError
