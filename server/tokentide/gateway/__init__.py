"""OpenAI and Text Generation Inference routes, on top of the asyncio client."""
