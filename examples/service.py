"""A chat service that caps each request, and each user's day, across all its workers.

    export BASE_URL=http://localhost:8080/v1 MODEL=your-model INPUT_RATE=3e-6 OUTPUT_RATE=15e-6
    uvicorn service:app --app-dir examples --workers 2
    curl -i localhost:8000/chat -H 'X-User: ann' --json '{"question": "Why is the sky blue?"}'

The rates are per token; replace them with your provider's, and set CACHE_READ_RATE if it has one.
If the endpoint needs a key, set OPENAI_API_KEY. To serve from several machines, set STORE to a
postgresql:// or redis:// URL.
"""

import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_openai import ChatOpenAI

from executionkit_integrations import BudgetError, BudgetExceededError, CostTracker, Rates
from executionkit_integrations.langchain import LangChainCostHandler

DAILY_CAP = os.environ.get("DAILY_CAP", "2.00")
REQUEST_CAP = os.environ.get("REQUEST_CAP", "0.10")

rates = Rates(
    input=os.environ["INPUT_RATE"],
    output=os.environ["OUTPUT_RATE"],
    cache_read=os.environ.get("CACHE_READ_RATE"),
)
budget = CostTracker(name="service", store=os.environ.get("STORE", "sqlite:///spend.db"))
model = ChatOpenAI(
    base_url=os.environ["BASE_URL"],
    model=os.environ["MODEL"],
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    budget.close()  # Stores any cost that is still on its way.


app = FastAPI(lifespan=lifespan)


@app.post("/chat")
async def chat(
    question: Annotated[str, Body(embed=True)],
    # A real service takes the user from its own authentication.
    x_user: Annotated[str, Header(min_length=1, max_length=256)],
) -> StreamingResponse:
    today = budget.child(x_user, max_cost=DAILY_CAP, per="day")
    handler = LangChainCostHandler(today.child(max_cost=REQUEST_CAP), rates=rates)
    chunks = model.astream(question, {"callbacks": [handler]})
    # A refusal comes before the first chunk, while the status can still be set.
    first = await anext(chunks)

    async def reply() -> AsyncIterator[str]:
        yield first.text
        try:
            async for chunk in chunks:
                yield chunk.text
        except BudgetExceededError:
            yield "\n[The spending cap was reached.]"

    return StreamingResponse(reply(), media_type="text/plain")


@app.exception_handler(BudgetError)
async def refuse(request: Request, error: BudgetError) -> JSONResponse:
    if isinstance(error, BudgetExceededError) and error.resets_at:
        seconds = max(1, math.ceil(error.resets_at.timestamp() - time.time()))
        return JSONResponse(
            {"detail": "Today's budget is spent."}, 429, {"Retry-After": str(seconds)}
        )
    return JSONResponse({"detail": "The budget cannot take this request now."}, 503)
