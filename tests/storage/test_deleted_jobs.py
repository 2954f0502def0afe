"""A job's inputs and outputs are deleted with its session, and outlive its graph."""

import asyncio

import pytest

from app.errors import NotFoundError
from app.services.job_table import JobKind
from models.tables import JobRow
from tests.flow import client as flows
from tests.live_server import SessionClient, eventually, expect_problem
from tests.small_models import scale
from tests.storage.directories import run_services


def create_session(server, name):
    server.http.post("/api/v1/sessions", json={"name": name}).raise_for_status()
    return SessionClient(server, name)


def queue_run(graph, x):
    return graph.post("/runs", json={"inputs": {"x": x}}).raise_for_status().json()


def get_outputs(server, job):
    return server.http.get(f"/api/v1/jobs/{job['id']}/outputs")


def list_jobs(server, **filters):
    return server.http.get("/api/v1/jobs", params=filters).json()["items"]


def test_deleting_a_session_deletes_its_jobs_and_their_tensors(server):
    other_graph = create_session(server, "with-kept-jobs").graph("g", scale(11))
    kept_job = server.job(queue_run(other_graph, [[1, 2]]))
    files_before = server.stored_files()
    session = create_session(server, "with-deleted-jobs")
    graph = session.graph("g", scale(12))
    finished = server.job(queue_run(graph, [[3, 4]]))
    verified = server.job(graph.post("/verify").json())
    with server.paused("executor"):
        unfinished = queue_run(graph, [[5, 6]])
        session.delete("", force=True).raise_for_status()
        expect_problem(get_outputs(server, unfinished), 404, "job_not_found")

    create_session(server, session.name)
    assert list_jobs(server, session=session.name) == []
    eventually(lambda: server.stored_files() <= files_before)
    graph.add(scale(12))
    expect_problem(get_outputs(server, finished), 404, "job_not_found")
    verification = server.http.get(f"/api/v1/jobs/{verified['id']}/verification")
    expect_problem(verification, 404, "job_not_found")
    assert get_outputs(server, kept_job).json() == {"outputs": {"y": [[11, 22]]}}


def test_a_deleted_sessions_job_is_not_found_while_it_is_still_ending(tmp_path):
    async def delete_session_during_job(services):
        async def delay_cancellation(_):
            try:
                started.set()
                await may_end.wait()
            finally:
                await may_end.wait()

        def insert_job(edit):
            row = JobRow(id="j", kind="run", state="queued", session="s", graph="g", version=1)
            row.arguments = {}
            edit.db.add(row)

        started, may_end = asyncio.Event(), asyncio.Event()
        services.jobs.handle(JobKind.RUN, delay_cancellation)
        await services.sessions.create("s", {})
        await services.catalog.edit(insert_job)
        await services.jobs.resume()
        await started.wait()
        waiter = asyncio.create_task(services.jobs.wait("j"))
        await services.sessions.delete("s", force=True)
        for read_job in (services.jobs.get, services.jobs.wait):
            with pytest.raises(NotFoundError):
                await read_job("j")
        may_end.set()
        return await waiter

    job = run_services(tmp_path / "data", delete_session_during_job, wait_for_collection=False)
    assert job.state == "cancelled"


@pytest.mark.parametrize("path", ["/versions/1", ""])
def test_deleting_a_version_or_graph_lets_its_runs_finish_and_keeps_outputs(server, graph, path):
    graph.add(scale(13))
    finished = server.job(queue_run(graph, [[1, 2]]))
    with server.paused("executor"):
        running = queue_run(graph, [[3, 4]])
        server.await_waiting(graph, 1)
        graph.add(scale(14), compile=False)
        graph.delete(path, force=True).raise_for_status()
    assert server.job(running)["state"] == "succeeded"
    assert get_outputs(server, finished).json() == {"outputs": {"y": [[13, 26]]}}
    assert get_outputs(server, running).json() == {"outputs": {"y": [[39, 52]]}}


@pytest.mark.parametrize("owner", ["session", "flow"])
def test_a_new_flow_of_the_same_name_has_no_results_of_the_deleted_one(server, owner):
    session = create_session(server, f"results-of-{owner}")
    flow = flows.FlowClient(server.http, "f", session.name)
    definition = flows.definition(a=flows.graph("g"))
    session.graph("g", scale(15))
    flow.add(definition)
    flow.feed({"x": [[1, 2]]})
    flow.run(x=[[0, 0]])
    session.delete("" if owner == "session" else "/flows/f", force=True).raise_for_status()
    if owner == "session":
        create_session(server, session.name).graph("g", scale(15))
    flow.add(definition)
    flow.feed({"x": [[3, 4]]})
    assert flow.drain() == [[[45, 60]]]
