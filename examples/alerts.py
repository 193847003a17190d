"""Tell a chat channel when a Run fails, or waits for a person.

CHAT_URL=https://chat.example.com/hooks/... followd run examples.alerts:app
"""

import json

from followd import App, Event

from .chat import connected, say

app = App(lifespan=connected)


@app.listener("alert-failures", types=["*.run.failed", "*.run.crashed", "*.run.deadline_exceeded"])
async def tell_of_failure(event: Event) -> None:
    await say(app, f"Run {event.run_id} of {event.log_id} ended: {event.outcome}")


@app.listener("alert-approvals", types=["wamp.interaction.opened", "wardrik.run.interrupted"])
async def ask_for_approval(event: Event) -> None:
    # After downtime this Event may be hours old, and its question long answered.
    for interaction in await app.client.open_interactions(event.log_id):
        # WAMP does not document which field of the Event names the Interaction.
        if json.dumps(interaction.id) in json.dumps(event.raw):
            await say(app, f"{event.log_id} is waiting for an answer to {interaction.id}")
