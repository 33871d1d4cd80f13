"""`scheduler-manage report`: the state of the cloud, as one page that needs no server.

`live.py` asks a worker what a snapshot does not hold. `survey.py` works out all that the page
shows, of which `attention.py` picks what is wrong. `hosts.py` packs the hosts for the page's
script, and `page.py` fills in the files of `templates/`.
"""
