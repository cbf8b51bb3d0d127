"""On a server's PYTHONPATH, makes it far less patient with a guest's transfers."""

from executor_server import pace

pace.SLACK_SECONDS, pace.SECONDS_A_CHUNK = 1.0, 0.01
