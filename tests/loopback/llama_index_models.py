"""LlamaIndex's real integration classes, pointed at a provider (or its URL), with no retries.

Keyword arguments go to the class. Imports are lazy, so that a test needs only what it uses.
"""

KEY = "loopback"


def _openai_options(provider, model):
    return {"model": model, "api_base": f"{provider}/v1", "api_key": KEY, "max_retries": 0}


def openai_chat(provider, **options):
    from llama_index.llms.openai import OpenAI

    return OpenAI(**_openai_options(provider, "gpt-4o") | options)


def openai_responses(provider, **options):
    from llama_index.llms.openai import OpenAIResponses

    return OpenAIResponses(**_openai_options(provider, "gpt-4o") | options)


def openai_completions(provider, **options):
    # Without a limit, the class would count the prompt with a tokenizer to choose one.
    defaults = {"model": "gpt-3.5-turbo-instruct", "max_tokens": 256}
    return openai_chat(provider, **defaults | options)


def openai_embeddings(provider, **options):
    from llama_index.embeddings.openai import OpenAIEmbedding

    return OpenAIEmbedding(**_openai_options(provider, "text-embedding-3-small") | options)


def azure(provider, **options):
    from llama_index.llms.azure_openai import AzureOpenAI

    defaults = {"engine": "my-deployment", "model": "gpt-4o", "max_retries": 0}
    return AzureOpenAI(
        azure_endpoint=str(provider), api_key=KEY, api_version="2024-10-21", **defaults | options
    )


def anthropic(provider, **options):
    from llama_index.llms.anthropic import Anthropic

    defaults = {"model": "claude-sonnet-4-5", "max_retries": 0}
    return Anthropic(base_url=str(provider), api_key=KEY, **defaults | options)


def gemini(provider, **options):
    from llama_index.llms.google_genai import GoogleGenAI

    # With both sizes given, the class does not look the model up.
    defaults = {"model": "gemini-2.5-flash", "max_tokens": 1024, "context_window": 1_000_000}
    defaults["max_retries"] = 0
    return GoogleGenAI(api_key=KEY, http_options={"base_url": str(provider)}, **defaults | options)


def bedrock(provider, **options):
    from botocore.config import Config
    from llama_index.llms.bedrock_converse import BedrockConverse

    # The class counts attempts, so 1 means no retry.
    defaults = {"model": "anthropic.claude-sonnet-4-5-20250929-v1:0", "max_retries": 1}
    return BedrockConverse(
        endpoint_url=str(provider),
        region_name="us-east-1",
        aws_access_key_id=KEY,
        aws_secret_access_key=KEY,
        botocore_config=Config(retries={"total_max_attempts": 1}),
        **defaults | options,
    )


def ollama(provider, **options):
    from llama_index.llms.ollama import Ollama

    # With the window given, the class does not look the model up.
    defaults = {"model": "llama3.2", "context_window": 8192}
    return Ollama(base_url=str(provider), **defaults | options)


def cohere(provider, **options):
    from llama_index.llms.cohere import Cohere

    # The class counts attempts, so 1 means no retry.
    defaults = {"model": "command-a-03-2025", "max_retries": 1}
    return Cohere(base_url=str(provider), api_key=KEY, **defaults | options)


def mistral(provider, **options):
    from llama_index.llms.mistralai import MistralAI

    defaults = {"model": "mistral-small-latest", "max_retries": 0}
    return MistralAI(endpoint=str(provider), api_key=KEY, **defaults | options)


def openai_like(provider, **options):
    from llama_index.llms.openai_like import OpenAILike

    return OpenAILike(is_chat_model=True, **_openai_options(provider, "deepseek-chat") | options)
