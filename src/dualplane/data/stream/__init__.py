"""ElasticStream.

The shards are dealt to splits, and the splits to the ranks. An epoch's order takes one sample of each split in turn,
passing over those that have run dry, and is cut into global batches. So it depends on no rank or worker.

    shards.py, huggingface.py   what a shard is, and how to open it
    fingerprints.py             whether it is the same at a resume
    reader.py, pickling.py      a rank's splits, read in chunks, in workers or not
    splits.py                   the samples that it holds until a step takes them
    merge.py                    the order, as far as all ranks know it, and the position in it
    sharing.py, exchange.py     which samples change ranks, so that all have equal shares, and how they get there
    feed.py                     those steps in turn, and the collectives between them
    stream.py                   the public class
"""
