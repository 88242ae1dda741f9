"""The LlamaIndex model that the examples call: your endpoint's, or a scripted one."""

from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage, ChatResponse, LLMMetadata, MockFunctionCallingLLM
from llama_index.core.llms.callbacks import llm_chat_callback


def llm(options):
    if not options.base_url:
        return ScriptedLLM(model=options.model, max_tokens=options.max_tokens)
    try:
        from llama_index.llms.openai_like import OpenAILike
    except ModuleNotFoundError:
        raise SystemExit(
            "To call an endpoint, run: pip install llama-index-llms-openai-like"
        ) from None
    return OpenAILike(
        model=options.model,
        api_base=options.base_url,
        api_key=options.api_key,
        max_tokens=options.max_tokens,
        is_chat_model=True,
        is_function_calling_model=True,
    )


class ScriptedLLM(MockFunctionCallingLLM):
    """Not a real model. It calls its tool until it is told to answer, and makes up its counts."""

    model: str
    max_tokens: int

    @property
    def metadata(self):
        return LLMMetadata(model_name=self.model, is_function_calling_model=True)

    @llm_chat_callback()
    async def astream_chat(self, messages, tools, **kwargs):
        reply = ChatMessage("I am a scripted model, not a real one.", role="assistant")
        if "final answer" not in messages[-1].content:
            name = tools[0].metadata.name
            reply.blocks.append(ToolCallBlock(tool_name=name, tool_call_id=f"call_{len(messages)}"))
        usage = {
            "prompt_tokens": 500 + 150 * len(messages),
            "completion_tokens": min(40, self.max_tokens),
        }

        async def chunks():
            yield ChatResponse(message=reply, delta=reply.content, raw={"usage": usage})

        return chunks()
