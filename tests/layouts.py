"""Miniature copies of corpus layouts. `voice(speaker, take)` gives 16 kHz samples for two numbers."""

from itertools import combinations, product

import av
import numpy as np
import soundfile

RATE = 16000


def generate_noise(speaker, take, seconds=0.1):
    samples = np.random.default_rng([speaker, take]).integers(-8000, 8000, round(seconds * RATE))
    return (samples / 2**15).astype(np.float32)


def write_audio(path, samples, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def encode_audio(path, samples, codec, rate=RATE, **options):
    """Write mono audio with one of FFmpeg's encoders."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], "flt", "mono")
        frame.rate = rate
        frame.pts = 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def write_speaker_directories(root, voice=generate_noise, speakers=3, takes=4, sessions=0):
    for speaker, take in product(range(speakers), range(takes)):
        session = f"day{take % sessions}/" if sessions else ""
        write_audio(root / f"s{speaker}/{session}{take}.wav", voice(speaker, take))
    return root


def write_librispeech(root, voice=generate_noise, train=2, evaluated=3, takes=4):
    """Two chapters for each reader."""
    readers = [";ID  |SEX| SUBSET           |MINUTES| NAME"]
    for speaker in range(train + evaluated):
        subset = "train-clean-100" if speaker < train else "dev-clean"
        reader = 100 + speaker
        readers.append(f"{reader}  | {'FM'[speaker % 2]} | {subset:<16} | 25.03 | Reader |{speaker}|")
        for take in range(takes):
            chapter = 5000 + 2 * speaker + take % 2
            directory = root / f"{subset}/{reader}/{chapter}"
            name = f"{reader}-{chapter}-{take // 2:04d}"
            write_audio(directory / f"{name}.flac", voice(speaker, take))
            with open(directory / f"{reader}-{chapter}.trans.txt", "a") as transcript:
                transcript.write(f"{name} SENTENCE NUMBER {take}\n")
    (root / "SPEAKERS.TXT").write_text("\n".join(readers) + "\n")
    return root


def write_timit(root, voice=generate_noise, train=2, evaluated=3, takes=4, case=str.upper):
    """SPHERE files named .WAV, as on the discs."""
    for speaker, take in product(range(train + evaluated), range(takes)):
        name = f"{'fm'[speaker % 2]}ab{chr(ord('a') + speaker // 10)}{speaker % 10}"
        sentence = f"sa{take + 1}" if take < 2 else f"sx{10 * speaker + take}"
        base = f"{'train' if speaker < train else 'test'}/dr{1 + speaker % 8}/{name}/{sentence}"
        samples = voice(speaker, take)
        write_audio(root / case(f"{base}.wav"), samples, format="NIST")
        (root / case(f"{base}.txt")).write_text(f"0 {len(samples)} Sentence {sentence}.\n")
    return root


def write_voxceleb1(root, voice=generate_noise, train=2, evaluated=3, takes=4):
    """With vox1_meta.csv, and a veri_test2.txt of all pairs of the evaluated speakers' utterances."""
    meta = ["VoxCeleb1 ID\tVGGFace1 ID\tGender\tNationality\tSet"]
    tested = []
    for speaker in range(train + evaluated):
        name = f"id{10001 + speaker}"
        part = "dev" if speaker < train else "test"
        meta.append(f"{name}\tPerson_{speaker}\t{'fm'[speaker % 2]}\tUK\t{part}")
        for take in range(takes):
            file = f"{name}/video{speaker:04d}-{take % 2}/{take // 2 + 1:05d}.wav"
            write_audio(root / "wav" / file, voice(speaker, take))
            tested += [file] * (part == "test")
    trials = [f"{int(one[:7] == other[:7])} {one} {other}\n" for one, other in combinations(tested, 2)]
    (root / "veri_test2.txt").write_text("".join(trials))
    (root / "vox1_meta.csv").write_text("\n".join(meta) + "\n")
    return root


def write_voxceleb2(root, voice=generate_noise, speakers=2, takes=4, first_speaker=100):
    """The dev part, in M4A."""
    meta = ["\ufeffVoxCeleb2 ID ,VGGFace2 ID ,Gender ,Set "]
    for speaker in range(first_speaker, first_speaker + speakers):
        meta.append(f"id{speaker:05d} ,n{speaker:06d} ,{'fm'[speaker % 2]} ,dev ")
        for take in range(takes):
            file = f"dev/aac/id{speaker:05d}/video{speaker:04d}-{take % 2}/{take + 1:05d}.m4a"
            encode_audio(root / file, voice(speaker, take), "aac")
    (root / "vox2_meta.csv").write_text("\r\n".join(meta) + "\r\n", encoding="utf-8")
    return root
