"""All that patches or inspects the objects of LlamaIndex and of its providers' clients.

Importing patches nothing. Each wrapper passes a call straight through unless a handler covers it.

Patched when the first handler is made:

    events       `CallbackManager.on_event_start` and `on_event_end`; a span handler and an event
                 handler on the root dispatcher
    chat_engines `StreamingAgentChatResponse.response_gen` and `async_response_gen`
    embeddings   the public methods that embed images, which become spans

Patched at first use:

    embeddings   an embedding class's request methods; OpenAI's `embeddings.create` on its client
    clients      the methods of a model's SDK client that structured calls and Anthropic's streams
                 use; the function that starts Bedrock's thread for an async stream
    gate         a model's `rate_limiter`
    workers      a pipeline's `transformations`, while it runs in several processes

Only read:

    models        the options that a model's class will send, and the method that a span runs
    frames        call stacks, generators and tracebacks
    langchain_llm the callbacks of the model inside a `LangChainLLM`

If one of these is missing, the cap still holds or a `CostWarning` says what is weakened.
tests/llama_index/test_moved_internals.py takes each away in turn.
"""
