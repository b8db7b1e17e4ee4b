"""The shop as a resumable app."""

from google.adk.apps import App, ResumabilityConfig
from shop.agent import root_agent as clerk

app = App(name="store", root_agent=clerk.clone(), resumability_config=ResumabilityConfig(is_resumable=True))
