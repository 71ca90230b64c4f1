from stream_engine.cli import main

main()
