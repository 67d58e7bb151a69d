"""A multi-tenant webhook gateway that delivers every event that it has acknowledged.

POST /events/TENANT adds an event to that tenant's Redis stream, and a consumer delivers it.
"""

import os
from functools import partial

from hypercorn import Config
from prometheus_client import REGISTRY, make_asgi_app
from starlette.applications import Starlette
from starlette.routing import Mount
from webhooks import RETRY_AFTER, Plan, Plans, connect, consume, make_api, ping, read_plans, sweep

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server, control_socket, file_lock, leader, probe_server
from trio_lifecycle.prometheus import LifecycleCollector

HOST = os.environ.get("HOST", "127.0.0.1")
PROBE_PORT = int(os.environ.get("PROBE_PORT", 8001))
WORKER = int(os.environ.get("TRIO_LIFECYCLE_WORKER", 0))
METRICS_PORT = int(os.environ.get("METRICS_PORT", 9100)) + WORKER

api_config = Config.from_mapping(bind=f"{HOST}:{os.environ.get('PORT', 8000)}")
metrics_config = Config.from_mapping(bind=f"{HOST}:{METRICS_PORT}")
metrics = Starlette(routes=[Mount("/", make_asgi_app())])

# The plumbing begins.
plans = tl.job(read_plans, reloadable=True)
db = tl.resource(connect, name="redis", checks=[tl.Check(ping, interval=1)])
tenants = tl.group(name="tenants")
shared = {"db": db, "plans": tl.live(plans)}
retry = tl.Restart(backoff=tl.Backoff(maximum=5))
sweeper = tl.periodic(sweep, every=RETRY_AFTER, needs=shared, restart=retry)


def consumer(name: str, plan: Plan) -> tl.Service[None]:
    return tl.Service(partial(consume, name, plan), needs={"db": db}, restart=retry)


async def follow(tenants: tl.Group, plans: Plans) -> None:  # runs again when the plans change
    await tenants.sync(plans, consumer)


async def register_metrics() -> None:
    REGISTRY.register(LifecycleCollector(tl.current_controller()))


tl.run(
    control_socket("gateway.sock"),
    probe_server(host=HOST, port=PROBE_PORT),
    tl.job(register_metrics),
    asgi_server(metrics, metrics_config, name="metrics"),
    plans,
    db,
    tenants,
    tl.job(follow, needs={"tenants": tenants, "plans": plans}),
    leader(file_lock("sweep.lock"), sweeper),
    asgi_server(make_api, api_config, name="api", needs=shared),
)
# The plumbing ends.
