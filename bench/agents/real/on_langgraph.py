from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from bench.agents.real import look_up

agent = create_agent(ChatOpenAI(model="gpt-4.1"), [look_up])
