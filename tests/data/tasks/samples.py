"""Small sample files in the published format of each task."""

E2E = """\
mr,ref
"name[Old Kiln], customer rating[high]",Old Kiln is rated highly.
"name[Café Nord], near[Old Kiln]","Café Nord, by Old Kiln."
"name[Old Kiln], customer rating[high]",People love Old Kiln.
"""

RNNLG = """\
##########
# A note #
##########
[
    ["inform(name='old kiln';food=thai)", "old kiln serves thai food", "a template"],
    ["?request(area)", "which area", "a template"],
    ["inform(name='old kiln';food=thai)", "try old kiln for thai", "a template"]
]
"""

WEBNLG = """\
<?xml version="1.0" encoding="UTF-8"?>
<benchmark>
  <entries>
    <entry category="Bridge" eid="Id1" size="2">
      <originaltripleset><otriple>Río_Bridge | spans | Tay</otriple></originaltripleset>
      <modifiedtripleset>
        <mtriple>Río_Bridge | crosses | River_Tay</mtriple>
        <mtriple>Río_Bridge | builtBy | "Ash &amp; Oak"</mtriple>
      </modifiedtripleset>
      <lex comment="good" lid="Id1">Ash &amp; Oak built Río Bridge over the Tay.</lex>
      <lex comment="good" lid="Id2">Río Bridge crosses the Tay.</lex>
    </entry>
    <entry category="Bridge" eid="Id2" size="1">
      <modifiedtripleset>
        <mtriple>River_Tay | country | Scotland</mtriple>
      </modifiedtripleset>
      <lex comment="good" lid="Id1">The Tay is in Scotland.</lex>
    </entry>
  </entries>
</benchmark>
"""

AMR = """\
# A bank of two graphs

# ::id one ::preferred
# ::snt The café opens .
# ::save-date today
(o / open-01
      :ARG1 (c / café))

# ::id two ::snt Rain ! ::file two.txt
(r / rain-01)
"""

PERSONACHAT = """\
1 your persona: i keep bees.
2 partner's persona: i sail.
3 any pets ?\tonly bees .\t\ta dog .|only bees .
4 do they sting ?\tnever .|not often .\t1
1 \thello !
2 hi .
3 still there ?
"""

DAILYDIALOG = """\
Tea ? __eou__ Yes , please . __eou__ Here . __eou__\t1\t2 1 1\t0 0 0
Tea ? __eou__ No .
Anyone ? __eou__
"""

DIALOGUES = [
    {"id": "a7", "summary": "Zoë is late. ", "dialogue": "Zoë: Late!\r\nKim: OK"},
    {"id": "b2", "summary": "Nobody speaks.", "dialogue": ""},
    {"id": "c5", "summary": "Kim waits.", "dialogue": "Zoë: Late!\r\nKim: OK"},
]


def write_file(directory, name, content):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)
