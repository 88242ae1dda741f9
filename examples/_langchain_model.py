"""The LangChain model that the examples call: your endpoint's, or a scripted one."""

from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatResult


def chat_model(options, name=None):
    name = name or options.model
    if not options.base_url:
        return ScriptedModel(model=name, max_tokens=options.max_tokens)
    try:
        from langchain_openai import ChatOpenAI
    except ModuleNotFoundError:
        raise SystemExit("To call an endpoint, run: pip install langchain-openai") from None
    return ChatOpenAI(
        model=name,
        base_url=options.base_url,
        api_key=options.api_key,
        max_tokens=options.max_tokens,
    )


class ScriptedModel(BaseChatModel):
    """Not a real model. It calls its tool until that says "Done", and makes up its token counts."""

    model: str
    max_tokens: int

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, tool_choice=None, **kwargs):
        return self.bind(tool=None if tool_choice == "none" else tools[0].name)

    def _generate(self, messages, stop=None, run_manager=None, tool=None, **kwargs):
        tokens_in, tokens_out = 200 + 100 * len(messages), min(40, self.max_tokens)
        reply = AIMessage(
            "I am a scripted model, not a real one.",
            usage_metadata={
                "input_tokens": tokens_in,
                "output_tokens": tokens_out,
                "total_tokens": tokens_in + tokens_out,
            },
        )
        if tool and not messages[-1].text.startswith("Done"):
            reply.tool_calls = [ToolCall(name=tool, args={}, id=uuid4().hex, type="tool_call")]
        return ChatResult(generations=[ChatGeneration(message=reply)])
