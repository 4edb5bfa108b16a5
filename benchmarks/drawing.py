"""The picture of a mesh's layout."""

from common import IMAGES, command, located

command("layout", located("meshes/4elt.graph"), "--plot", IMAGES / "4elt.png")
print("![The 4elt mesh, laid out](../images/4elt.png)")
