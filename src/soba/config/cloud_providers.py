"""The built-in providers in companies' clouds, whose addresses depend on the user's account."""

import os

from soba.config.settings import Cloud, ProviderDefinition

# These stand in an address for what is found when the provider is used. No host can have either.
REGION = "{region}"
RESOURCE = "{resource}"

CLOUDS_WITHOUT_EMBEDDINGS = ("bedrock", "vertex")
"""They make embeddings only through APIs of their own, which Soba does not speak."""

CREDENTIAL_PATH_VARIABLES: dict[Cloud, tuple[str, ...]] = {
    "azure": (
        *("AZURE_CONFIG_DIR", "AZD_CONFIG_DIR"),
        *("AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE"),
    ),
    "bedrock": (
        *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CREDENTIAL_FILE", "BOTO_CONFIG"),
        *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        "AWS_LOGIN_CACHE_DIRECTORY",
    ),
    "vertex": ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"),
}
"""The variables that tell each cloud's library of a file or a folder with credentials."""


def cloud_providers() -> dict[str, ProviderDefinition]:
    """`azure`, `bedrock` and `vertex` by id. They are used only when the user names them.

    None has a default model: an account serves only those that it has enabled, and the id can
    decide where in the world a request is processed.
    """
    azure = ProviderDefinition(
        id="azure",
        name="Azure OpenAI",
        base_url=first_variable("AZURE_OPENAI_ENDPOINT") or f"https://{RESOURCE}.openai.azure.com",
        api_key_env="AZURE_OPENAI_API_KEY",
        adapter="openai-responses",
        cloud="azure",
    )
    bedrock = ProviderDefinition(
        id="bedrock",
        name="Amazon Bedrock",
        base_url=first_variable("ANTHROPIC_BEDROCK_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
        or f"https://bedrock-runtime.{REGION}.amazonaws.com",
        api_key_env="AWS_BEARER_TOKEN_BEDROCK",
        adapter="anthropic",
        cloud="bedrock",
    )
    vertex = ProviderDefinition(
        id="vertex",
        name="Google Vertex AI",
        base_url=first_variable("ANTHROPIC_VERTEX_BASE_URL")
        or f"https://{REGION}-aiplatform.googleapis.com/v1",
        adapter="anthropic",
        cloud="vertex",
    )
    return {provider.id: provider for provider in (azure, bedrock, vertex)}


def first_variable(*names: str) -> str | None:
    """The value of the first of these environment variables that is set and not blank."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
