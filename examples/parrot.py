"""A live agent that needs no model, and a caller that sends it a WAV file.

runcontrol serve examples/parrot.py:parrot
python examples/parrot.py question.wav answer.wav
"""

import asyncio
import sys
import wave

from runcontrol import Client, errors
from runcontrol_server.agent import Frame, Live, Run, with_live


async def repeat(live: Live, speech: list[Frame]) -> None:
    async with live.exchange() as run:
        # A real agent gets this text from its model.
        run.hear(f"({len(speech)} frames of sound)")
        run.say("Here is what you said.")
        for frame in speech:
            live.play(frame.data, frame.media_type)
            await asyncio.sleep(0.01)


async def talk(live: Live) -> None:
    speech: list[Frame] = []
    async with asyncio.TaskGroup() as answers:
        answer = None
        async for frame in live:
            if frame.kind == "speech_started" and answer and answer.cancel():
                live.barge_in()
            elif frame.kind == "audio":
                speech.append(frame)
            elif frame.kind == "speech_ended":
                answer, speech = answers.create_task(repeat(live, speech)), []
            elif frame.kind == "text":
                async with live.exchange(frame.text) as run:
                    run.say(frame.text)


@with_live(talk)
async def parrot(run: Run) -> str:
    """Repeats what it is told, in text or in sound."""
    return run.input.text


def call_with(question: str, answer: str, address: str = "127.0.0.1:50051") -> None:
    sound, rate = bytearray(), 16_000
    with Client(address) as client:
        with client.live(agent="parrot") as call:
            call.start_speech()
            call.send_wav(question)
            call.end_speech()
            call.done_sending()
            for response in call:
                if response.HasField("media"):
                    sound += response.media.data
                    rate = int(response.media.media_type.partition("rate=")[2])
        for message in client.list_messages(call.session_id):
            print(f"{message.author or 'you'}: {message.text}")
    with wave.open(answer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(sound)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit("Usage: parrot.py QUESTION.wav ANSWER.wav [HOST:PORT]")
    try:
        call_with(*sys.argv[1:])
    except (OSError, ValueError, errors.RunControlError) as error:
        sys.exit(str(error))
