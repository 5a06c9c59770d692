"""Recognition of the wav.scp commands that only convert one file to WAV, and so need not be run."""

import os
import re
import shlex
import shutil

# A space in these patterns matches the tab that is appended to each argument.
INPUT_FILE = r"(?:file:)?(?P<file>[^-\t][^\t]*) "
SOX_OUTPUT_OPTIONS = r"(?:-t \.?wav |-[rb] [\d.]+k? |-c 1 |-e signed(?:-integer)? |-[sLDRG2q] |-V\d? )*"
FFMPEG_GLOBAL_OPTION = r"-(?:v|loglevel) \w+ |-(?:y|nostdin|hide_banner|nostats) "
CONVERSION_PATTERNS = {
    "cat": INPUT_FILE,
    "flac": rf"(?:-[cds]+ |--(?:decode|stdout|silent|totally-silent) )+{INPUT_FILE}(?:-[cds]+ )*",
    "sph2pipe": rf"(?:-f (?:wav|rif) |-p |-c (?P<channel_number>[12]) )*{INPUT_FILE}",
    "sox": (
        rf"(?:-[DRGq] |-V\d? |-t \.?(?:wav|flac|sph|mp3|ogg|aiff) )*{INPUT_FILE}{SOX_OUTPUT_OPTIONS}- "
        r"(?:remix (?P<channel_number>[1-9]\d?) |remix - |channels 1 |rate (?:-[a-zA-Z] )*[\d.]+k? )*"
    ),
    "ffmpeg": (
        rf"(?:{FFMPEG_GLOBAL_OPTION})*-i {INPUT_FILE}"
        rf"(?:{FFMPEG_GLOBAL_OPTION}|-vn |-f wav |-(?:acodec|c:a) pcm_s16le |-ac 1 |-(?:ar|ab) \d+k? "
        r"|(?:-map_channel 0\.0\.|-af pan=mono\|c0=c)(?P<channel_index>\d\d?) )*(?:-|pipe:1?) "
    ),
}
"""The arguments of each program. `channel_number` counts from 1, and `channel_index` from 0."""
STDERR_REDIRECTION = re.compile(r"\s2>\s*/dev/null")
SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\t]")
QUOTED_LITERAL = re.compile(r"'[^']*'|\"[^\"$`]*\"")


def parse_conversion_command(command: str, allow_commands: bool) -> tuple[str, int] | None:
    """Return the file and the channel (-1 for all) that `command` converts, or None if it does more.

    With `allow_commands`, an installed sph2pipe also gives None: only it decodes shorten-coded mu-law.
    """
    command = STDERR_REDIRECTION.sub("", command)
    if SHELL_SYNTAX.search(QUOTED_LITERAL.sub("", command)):
        return None
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        return None
    program_name = os.path.basename(program)
    if program_name not in CONVERSION_PATTERNS:
        return None
    if program_name == "sph2pipe" and allow_commands and shutil.which(program):
        return None
    match = re.fullmatch(CONVERSION_PATTERNS[program_name].replace(" ", r"\t"), "\t".join([*arguments, ""]))
    if not match:
        return None
    groups = match.groupdict()
    if groups.get("channel_index"):
        return groups["file"], int(groups["channel_index"])
    if groups.get("channel_number"):
        return groups["file"], int(groups["channel_number"]) - 1
    return groups["file"], -1
