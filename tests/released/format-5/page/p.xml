<?xml version="1.0" encoding="UTF-8"?>
<!-- A note -->
<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15">
  <Page imageFilename="p.png" imageWidth="400" imageHeight="400"><TextRegion id="r">
    <TextLine id="l0">
      <Coords points="40,20 103,20 103,67 40,67"/><Baseline points="40,62 103,62"/>
      <TextEquiv><Unicode>ab c</Unicode></TextEquiv>
    </TextLine>
    <TextLine id="l1">
      <Coords points="40,100 103,100 103,147 40,147"/><Baseline points="40,142 103,142"/>
      <TextEquiv><Unicode>ca b</Unicode></TextEquiv>
    </TextLine>
    <TextLine id="l2">
      <Coords points="40,180 119,180 119,227 40,227"/><Baseline points="40,222 119,222"/>
      <TextEquiv><Unicode>bb ac</Unicode></TextEquiv>
    </TextLine>
  </TextRegion></Page>
</PcGts>
