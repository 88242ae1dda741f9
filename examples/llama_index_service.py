"""A LlamaIndex agent as a service. It answers within each user's allowance for the day.

    export BASE_URL=http://localhost:8080/v1 MODEL=your-model INPUT_RATE=3e-6 OUTPUT_RATE=15e-6
    uvicorn llama_index_service:app --app-dir examples --workers 2
    curl localhost:8000/ask -H 'X-User: ann' --json '{"question": "Where is order 17?"}'
    curl localhost:8000/allowance -H 'X-User: ann'

The rates are per token; replace them with your provider's, and set CACHE_READ_RATE if it has one.
If the endpoint needs a key, set OPENAI_API_KEY. To serve from several machines, set STORE to a
postgresql:// or redis:// URL.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header
from fastapi.responses import JSONResponse
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike

from executionkit_integrations import BudgetError, CostTracker, Rates
from executionkit_integrations.llama_index import LlamaIndexCostHandler

DAILY_CAP = os.environ.get("DAILY_CAP", "2.00")

rates = Rates(
    input=os.environ["INPUT_RATE"],
    output=os.environ["OUTPUT_RATE"],
    cache_read=os.environ.get("CACHE_READ_RATE"),
)
company = CostTracker(name="service", store=os.environ.get("STORE", "sqlite:///spend.db"))


def find_order(number: int) -> str:
    """Say where an order is."""
    return f"Order {number} has left the warehouse."


llm = OpenAILike(
    api_base=os.environ["BASE_URL"],
    model=os.environ["MODEL"],
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
    is_chat_model=True,
    is_function_calling_model=True,
    context_window=int(os.environ.get("CONTEXT_WINDOW", "128000")),
)
agent = FunctionAgent(llm=llm, tools=[find_order])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    company.close()  # Stores any cost that is still on its way.


app = FastAPI(lifespan=lifespan)


def allowance_of(x_user: Annotated[str, Header(min_length=1, max_length=256)]) -> CostTracker:
    # A real service takes the user from its own authentication.
    return company.child(x_user, max_cost=DAILY_CAP, per="day")


Allowance = Annotated[CostTracker, Depends(allowance_of)]


@app.post("/ask")
async def ask(question: Annotated[str, Body(embed=True)], allowance: Allowance):
    spent = "You have used today's allowance."
    async with LlamaIndexCostHandler(allowance, rates=rates, on_limit="answer", message=spent):
        output = await agent.run(question, max_iterations=100)
    return {
        "answer": str(output),
        "was_cut_short": "budget_exceeded" in output.response.additional_kwargs,
    }


@app.get("/allowance")
async def show_allowance(allowance: Allowance):
    status = await allowance.astatus()
    return {"remaining": status.remaining, "renews": status.resets_at}


@app.exception_handler(BudgetError)
async def refuse(request, error):
    return JSONResponse({"detail": "The budget cannot take this request now."}, 503)
