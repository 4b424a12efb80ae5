"""Keeps what schemathesis sends within the test's directory, and away from calls that would end or stall its run."""

import os
import re

import schemathesis


def confined(path):
    """The agent refuses a relative path itself."""
    if isinstance(path, str) and path.startswith("/"):
        return os.environ["PLAYGROUND"] + path.replace("..", "__")
    return path


def confine(value):
    """Moves every path, at any depth, since a malformed body has no fixed shape."""
    if isinstance(value, dict):
        return {key: confine(item) for key, item in value.items()}
    if isinstance(value, list):
        return [confine(item) for item in value]
    return confined(value)


@schemathesis.hook
def before_call(context, case, **kwargs):
    route, parameters = case.path.removeprefix("/api/v1"), case.path_parameters
    if route == "/jobs" and isinstance(case.body, dict):
        case.body = confine(case.body)
    # No id is taken from an answer, so most made-up ones become those of the test's three jobs.
    job = re.fullmatch(r"(?:[a-z][a-z0-9]{0,9}-)?([0-9]{1,18})", str(parameters.get("id")))
    if job and int(job[1]) % 4 < 3:
        parameters["id"] = f"a-{int(job[1]) % 4 + 1}"
    # Only this job has ended. A wait for any other would never return.
    if route.endswith(("/wait", "/logs")) and any(char.isdigit() for char in str(parameters.get("id"))):
        parameters["id"] = "a-1"
    if (
        route == "/prune"
        and isinstance(case.body, dict)
        and type(age := case.body.get("older_than_seconds")) is int
    ):
        case.body["older_than_seconds"] = age + 3600 if 0 <= age < 3600 else age
    # A token that expired during the run would make later answers depend on the machine's speed.
    if (
        route == "/tokens"
        and isinstance(case.body, dict)
        and type(life := case.body.get("expires_seconds")) is int
    ):
        case.body["expires_seconds"] = life + 86400 if 0 < life < 86400 else life
    if route == "/tokens/{name}" and parameters.get("name") == "schemathesis":
        parameters["name"] = "another"
    # Without the other site, which has the cores, every later job would be refused.
    if parameters.get("action") == "remove" and str(parameters.get("name")).lower() == "b":
        parameters["action"] = "drain"
