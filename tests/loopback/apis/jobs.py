"""Batches, hosted agents, containers and tuning, and cancelling them. Each is only accepted."""

from . import openai_shared as shared

NAME = "jobs"
PATH = r"/(batches|sessions|containers|fine_tuning/jobs)(/[^/]+/(cancel|events))?$"
error = shared.error


def read(request):
    request.model = request.get("model", "")


def whole(request, answer):
    return {"id": f"job_{answer.id}", "status": "in_progress"}
