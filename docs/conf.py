"""Sphinx's settings. Build with `tools/test -e docs`."""

import sys
from pathlib import Path
from urllib.parse import urlsplit

from docutils import nodes
from sphinx import addnodes
from sphinx.util import logging

from scheduler_worker.cmd import manage

LOG = logging.getLogger(__name__)

project = "scheduler-worker"
extensions = ["cliff.sphinxext", "oslo_config.sphinxext"]
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
# Help texts mark names as `this`.
default_role = "literal"
smartquotes = False

autoprogram_cliff_application = manage.Manage.NAME
# The page describes once the flags that shape every command's output.
autoprogram_cliff_ignored = [
    *("--help", "--format", "--column", "--noindent", "--prefix", "--variable", "--quote"),
    *("--max-width", "--fit-width", "--print-empty"),
    *("--sort-column", "--sort-ascending", "--sort-descending"),
]


def announce_commands(app):
    """cliff's extension finds only entry points, and scheduler-manage has a table of its own."""
    metadata = Path(app.doctreedir, "commands.dist-info")
    metadata.mkdir(parents=True, exist_ok=True)
    lines = [f"{name} = {manage.__name__}.{target}" for name, target in manage.COMMANDS.items()]
    (metadata / "METADATA").write_text("Name: commands\n")
    (metadata / "entry_points.txt").write_text("\n".join(["[scheduler_manage]", *lines]))
    sys.path.append(str(metadata.parent))


def follow_links(app, doctree, docname):
    """Pages link to files, so that the links work in the repository too. Check and convert them."""
    for link in list(doctree.findall(nodes.reference)):
        url = urlsplit(link.get("refuri", ""))
        if url.scheme or not url.path or link.get("internal"):
            continue
        source = next(each.source for each in ancestry(link) if each.source)
        path = (Path(source).parent / url.path).resolve()
        page = app.env.path2doc(path) if path.is_relative_to(app.srcdir) else None
        if path.name == "CHANGELOG.rst":  # A page of the manual includes it.
            page = "changelog"
        if not path.exists() or (url.fragment and url.fragment not in anchors(app, page)):
            LOG.warning("%s does not exist", link["refuri"], location=link)
        elif page:
            target = app.builder.get_relative_uri(docname, page)
            link["refuri"] = url._replace(path=target).geturl()
        else:
            name = str(app.env.dlfiles.add_file(docname, path))
            download = addnodes.download_reference("", "", *link.children, filename=name)
            link.replace_self(download)


def find_images(app, doctree):
    """The README is included from another folder, and its images are relative to that."""
    for image in doctree.findall(nodes.image):
        source = next(each.source for each in ancestry(image) if each.source)
        path = (Path(source).parent / image["uri"]).resolve()
        image["uri"] = f"/{path.relative_to(app.srcdir)}"


def ancestry(node):
    while node is not None:
        yield node
        node = node.parent


def anchors(app, page):
    return app.env.get_doctree(page).ids if page else ()


def setup(app):
    app.connect("builder-inited", announce_commands)
    app.connect("doctree-read", find_images, priority=100)
    app.connect("doctree-resolved", follow_links)
