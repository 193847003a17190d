"""The app that the demo's service runs: three of the examples together."""

from followd import App
from followd.demo.examples import billing, transcript, usage
from followd.demo.examples.tables import creating

app = App(lifespan=creating(billing.TABLES, transcript.TABLES, usage.TABLES))
for example in (billing.app, transcript.app, usage.app):
    app.handlers |= example.handlers
    app.resets |= example.resets
