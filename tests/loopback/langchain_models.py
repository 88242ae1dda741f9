"""LangChain's real integration classes, pointed at a provider (or its URL), with no retries.

Keyword arguments go to the class. Imports are lazy, so that a test needs only what it uses.
"""

KEY = "loopback"


def _openai_options(provider, model):
    return {"model": model, "base_url": f"{provider}/v1", "api_key": KEY, "max_retries": 0}


def openai_chat(provider, **options):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(**_openai_options(provider, "gpt-4o") | options)
    # From Python 3.12, threads that make the first call together race to fill this cache.
    assert model._serialized
    return model


def openai_responses(provider, **options):
    return openai_chat(provider, use_responses_api=True, **options)


def openai_completions(provider, **options):
    from langchain_openai import OpenAI

    return OpenAI(**_openai_options(provider, "gpt-3.5-turbo-instruct") | options)


def openai_embeddings(provider, **options):
    from langchain_openai import OpenAIEmbeddings

    # Checking the length would download a tokenizer.
    defaults = {"check_embedding_ctx_length": False}
    defaults |= _openai_options(provider, "text-embedding-3-small")
    return OpenAIEmbeddings(**defaults | options)


def azure(provider, **options):
    from langchain_openai import AzureChatOpenAI

    defaults = {"azure_deployment": "my-deployment", "api_version": "2024-10-21", "max_retries": 0}
    return AzureChatOpenAI(azure_endpoint=str(provider), api_key=KEY, **defaults | options)


def anthropic(provider, **options):
    from langchain_anthropic import ChatAnthropic

    defaults = {"model": "claude-sonnet-4-5", "max_tokens": 1024, "max_retries": 0}
    return ChatAnthropic(base_url=str(provider), api_key=KEY, **defaults | options)


def gemini(provider, **options):
    from langchain_google_genai import ChatGoogleGenerativeAI

    # Google's SDK counts attempts, so 1 means no retry.
    defaults = {"model": "gemini-2.5-flash", "max_retries": 1, "vertexai": False}
    return ChatGoogleGenerativeAI(base_url=str(provider), api_key=KEY, **defaults | options)


def bedrock(provider, **options):
    from langchain_aws import ChatBedrockConverse

    return _on_bedrock(ChatBedrockConverse, provider, options)


def bedrock_invoke(provider, **options):
    from langchain_aws import ChatBedrock

    return _on_bedrock(
        ChatBedrock, provider, {"provider": "anthropic", "beta_use_converse_api": False} | options
    )


def _on_bedrock(model_class, provider, options):
    from botocore.config import Config

    return model_class(
        endpoint_url=str(provider),
        region_name="us-east-1",
        aws_access_key_id=KEY,
        aws_secret_access_key=KEY,
        config=Config(retries={"total_max_attempts": 1}),
        **{"model": "anthropic.claude-sonnet-4-5-20250929-v1:0"} | options,
    )


def ollama(provider, **options):
    from langchain_ollama import ChatOllama

    return ChatOllama(base_url=str(provider), **{"model": "llama3.2"} | options)


def ollama_completions(provider, **options):
    from langchain_ollama import OllamaLLM

    return OllamaLLM(base_url=str(provider), **{"model": "llama3.2"} | options)


def openrouter(provider, **options):
    from langchain_openrouter import ChatOpenRouter

    return ChatOpenRouter(**_openai_options(provider, "openai/gpt-4o") | options)


def perplexity(provider, **options):
    from langchain_perplexity import ChatPerplexity
    from perplexity import AsyncPerplexity, Perplexity

    settings = {"base_url": str(provider), "api_key": KEY, "max_retries": 0}
    clients = {"client": Perplexity(**settings), "async_client": AsyncPerplexity(**settings)}
    return ChatPerplexity(api_key=KEY, **clients, **{"model": "sonar"} | options)


def cohere(provider, **options):
    from langchain_cohere import ChatCohere

    defaults = {"model": "command-a-03-2025"}
    return ChatCohere(base_url=str(provider), cohere_api_key=KEY, **defaults | options)


def mistral(provider, **options):
    from langchain_mistralai import ChatMistralAI

    # The class counts attempts, so 1 means no retry.
    defaults = _openai_options(provider, "mistral-small-latest") | {"max_retries": 1}
    return ChatMistralAI(**defaults | options)


def together(provider, **options):
    from langchain_together import ChatTogether

    return ChatTogether(**_openai_options(provider, "openai/gpt-oss-20b") | options)


def groq(provider, **options):
    from langchain_groq import ChatGroq

    defaults = _openai_options(provider, "llama-3.3-70b-versatile") | {"base_url": str(provider)}
    return ChatGroq(**defaults | options)


def hugging_face(provider, *, model="Qwen/Qwen3-8B", **options):
    from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint

    endpoint = HuggingFaceEndpoint(endpoint_url=f"{provider}/v1", huggingfacehub_api_token=KEY)
    # The class takes a repository or a URL, never both, and would look a repository up.
    endpoint.repo_id = model
    return ChatHuggingFace(llm=endpoint, **options)
