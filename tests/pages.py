"""Small pages for the recogniser of `lines.wired`. Line n starts at x = 40 and y = 20 + 80 n."""

from pathlib import Path

from lines import drawn
from PIL import Image

ALTO = """<?xml version="1.0" encoding="UTF-8"?>
<!-- A note -->
<alto xmlns="http://www.loc.gov/standards/alto/ns-v4#">
  <Description><sourceImageInformation><fileName>p.png</fileName></sourceImageInformation>
  </Description>
  <Layout><Page ID="p" WIDTH="400" HEIGHT="400"><PrintSpace><TextBlock ID="r">{}
  </TextBlock></PrintSpace></Page></Layout>
</alto>
"""
PAGE = """<?xml version="1.0" encoding="UTF-8"?>
<!-- A note -->
<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15">
  <Page imageFilename="p.png" imageWidth="400" imageHeight="400"><TextRegion id="r">{}
  </TextRegion></Page>
</PcGts>
"""
LINES = {
    "alto": """
    <TextLine ID="l{number}">
      <Shape><Polygon POINTS="{points}"/></Shape>
      <String CONTENT="{text}"/>
    </TextLine>""",
    "page": """
    <TextLine id="l{number}">
      <Coords points="{points}"/>{baseline}
      <TextEquiv><Unicode>{text}</Unicode></TextEquiv>
    </TextLine>""",
}


def write_page(kind, shown, texts=None, folder=Path(), baselines=False):
    """Write `p.png` with the lines `shown`, and `p.xml` with `texts` as their transcriptions.

    Only PAGE can be given baselines.
    """
    image, lines = Image.new("L", (400, 400), 255), []
    for number, (visible, text) in enumerate(zip(shown, texts or shown, strict=True)):
        line, top = Image.fromarray(drawn(visible)), 20 + 80 * number
        image.paste(line, (40, top))
        right, bottom = 39 + line.width, top + 47
        points = f"40,{top} {right},{top} {right},{bottom} 40,{bottom}"
        baseline = f'<Baseline points="40,{top + 42} {right},{top + 42}"/>' if baselines else ""
        lines.append(LINES[kind].format(number=number, points=points, text=text, baseline=baseline))
    folder.mkdir(exist_ok=True)
    image.save(folder / "p.png")
    content = {"alto": ALTO, "page": PAGE}[kind].format("".join(lines))
    (folder / "p.xml").write_text(content, encoding="utf-8")
    return folder / "p.xml"


def edit(file, *changes):
    """Replace each old text by the new one that follows it."""
    content = file.read_text(encoding="utf-8")
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in content
        content = content.replace(old, new, 1)
    file.write_text(content, encoding="utf-8")
    return file
