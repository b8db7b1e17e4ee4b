"""Makes a run's `Input` of what the ledger accepted."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.files import read_blob
from runcontrol_server.agent.host import Host
from runcontrol_server.agent.values import Blob, ClientTool, File, Input
from runcontrol_server.contract import jsontext


async def read_input(host: Host, run_accepted: bytes) -> Input:
    accepted = pb.RunAccepted.FromString(run_accepted)
    files = [
        File(blob.name, blob.media_type, await read_blob(host, blob.blob_id), Blob.of(blob))
        for blob in accepted.files
    ]
    tools = [
        ClientTool(tool.name, tool.description, jsontext.loads(tool.parameters_json))
        for tool in accepted.tools
    ]
    settings = jsontext.loads(accepted.settings_json) or {}
    return Input(accepted.text, files, jsontext.loads(accepted.data_json), tools, settings)
