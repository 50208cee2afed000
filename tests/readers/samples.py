"""Small data files, for the tests of the readers."""

import numpy as np

from fastsde.readers import read

NAN = np.nan
CSV = """\
series,time,pulse,heat,label
007,0,1200.5,-0.25,Up
007,2,,1.5,Up
7,0,3,4,Down
7,1,5.75,,Down
"""
VALUES = [[1200.5, -0.25], [NAN, 1.5], [3, 4], [5.75, NAN]]
READINGS = """\
series,time,variable,value,label
7,1,pulse,5.75,Down
007,0,pulse,1200.5,Up
007,0,heat,-0.25,Up
007,2,heat,1.5,Up
007,2,pulse,NA,Up
7,0,pulse,3,Down
7,0,heat,4,Down
"""
TS = """\
# A comment
@problemName Sample
@timeStamps false
@missing true
@univariate false
@dimensions 2
@equalLength true
@seriesLength 2
@classLabel true Up Down
@data
1200.5,?:-0.25,1.5:Up
3,5.75:4,?:Down
"""
STAMPED = TS.replace("Stamps false", "Stamps true").split("1200.5")[0] + (
    "(0.5,1),(2,3):(0.5,4),(1,?):Up\n(1,6),(0,5):(0,7),(1,8):Down\n"
)
RELATIONAL = """\
% Rows follow @data.
@relation sample
@attribute bag relational
@attribute first numeric
@attribute second numeric
@end bag
@attribute kind {Up, 'Down'}
@data
'1200.5,?\\n-0.25,1.5',Up
"3,5.75\\n4,?", 'Down'
%
"""
FLAT = """\
@RELATION sample
@ATTRIBUTE first REAL
@ATTRIBUTE 'the second' NUMERIC
@ATTRIBUTE kind {01,'a, b'}
@DATA
1.5,?,01
3, 4,'a, b'
"""


def loader(tmp_path):
    def load(contents, suffix=".csv", **options):
        path = tmp_path / f"sample{suffix}"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read(path, **options)

    return load


def with_times(*times):
    return "id,date,x,class\n" + "".join(f'a,"{time}",{n},up\n' for n, time in enumerate(times))


def semicolons(*values):
    return "id;t;x;label\n" + "".join(f"a;{n};{value};up\n" for n, value in enumerate(values))


HEADER, *ROWS = CSV.splitlines(keepends=True)
