from spkid.cli import main

main(prog_name="spkid")
