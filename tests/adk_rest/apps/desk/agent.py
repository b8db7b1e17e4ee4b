"""An agent that transfers to one whose callback sees each token, or to one that has none."""

from google.adk.agents import LlmAgent


def shout(callback_context, llm_response):
    for part in llm_response.content.parts if llm_response.content else ():
        part.text = part.text and part.text.upper()


def mark(callback_context, llm_request):
    callback_context.state["temp:mark"] = "never stored"


loud = LlmAgent(name="loud", model="gemini-2.5-flash", before_model_callback=mark, after_model_callback=shout)
quiet = LlmAgent(name="quiet", model="gemini-2.5-flash", before_model_callback=mark)
root_agent = LlmAgent(name="desk", model="gemini-2.5-flash", sub_agents=[loud, quiet])
