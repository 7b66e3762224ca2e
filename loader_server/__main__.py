from loader_server.cli.main import run

run()
