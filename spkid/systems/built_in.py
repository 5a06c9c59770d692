"""The methods that ship with spkid. Of the steps that write one column, the first is the default."""

from spkid.features.augmentation import Augment
from spkid.features.extractor import Features
from spkid.models.external_embeddings import ExternalEmbeddingReader
from spkid.models.frame_level.glds import GldsExtractor
from spkid.models.frame_level.mlp import MlpScorer
from spkid.models.frame_level.msso import SecondOrderScorer
from spkid.models.frame_level.vq import VqScorer
from spkid.models.gmm.adaptation import AdaptationStep, MapAdaptation
from spkid.models.gmm.fisher import FisherVectorExtractor
from spkid.models.gmm.gmm_ubm import GmmUbmScorer
from spkid.models.gmm.mllr import MllrAdaptation, MllrMapAdaptation, MllrTransformExtractor
from spkid.models.gmm.recording_gmm import RecordingGmmExtractor
from spkid.models.gmm.speaker_gmms import SpeakerGmmScorer
from spkid.models.gmm.statistics import FirstOrderStatisticsStep, SecondOrderStatisticsStep
from spkid.models.gmm.supervector import SupervectorExtractor
from spkid.models.gmm.ubm import Ubm
from spkid.models.neural.extractor import Neural
from spkid.models.phones.adaptation import PhoneAdaptationEvaluator
from spkid.models.phones.eigenvoices import PhoneEigenvoices
from spkid.models.phones.recognizer import ForcedAlignmentStep, PhoneRecognizer
from spkid.models.sequence.dtw import DtwScorer
from spkid.models.sequence.hmm import PhraseHmmScorer
from spkid.models.sequence.hmm_ergodic import ErgodicHmmScorer
from spkid.models.subspace.eigenvoices import EigenvoiceExtractor, MledAdaptation
from spkid.models.subspace.ivector import IvectorExtractor
from spkid.models.subspace.reference_speakers import AnchorModelExtractor, ReferenceSpeakers
from spkid.models.subspace.relative_adaptation import RmpAdaptation, RswAdaptation, SpeakerClusterAdaptation
from spkid.scoring.distances import AngleBackend, CosineBackend, EuclideanBackend
from spkid.scoring.domain_adaptation import DomainAdaptation
from spkid.scoring.frame_svm import FrameSvmScorer
from spkid.scoring.kfd import KfdBackend
from spkid.scoring.normalization import ScoreNormalizer
from spkid.scoring.plda import PldaBackend
from spkid.scoring.pretrained import PretrainedBackend
from spkid.scoring.projection import EmbeddingProjection
from spkid.scoring.svm import SvmBackend
from spkid.scoring.tiebreak import TiebreakScorer

BUILT_IN_METHODS = (
    CosineBackend,
    AngleBackend,
    EuclideanBackend,
    SvmBackend,
    KfdBackend,
    ScoreNormalizer,
    PldaBackend,
    EmbeddingProjection,
    DomainAdaptation,
    GmmUbmScorer,
    TiebreakScorer,
    FrameSvmScorer,
    GldsExtractor,
    MlpScorer,
    SecondOrderScorer,
    VqScorer,
    Augment,
    ExternalEmbeddingReader,
    Features,
    Ubm,
    MapAdaptation,
    AdaptationStep,
    FisherVectorExtractor,
    MllrAdaptation,
    MllrMapAdaptation,
    MllrTransformExtractor,
    RecordingGmmExtractor,
    SpeakerGmmScorer,
    FirstOrderStatisticsStep,
    SecondOrderStatisticsStep,
    SupervectorExtractor,
    Neural,
    PretrainedBackend,
    DtwScorer,
    PhraseHmmScorer,
    ErgodicHmmScorer,
    EigenvoiceExtractor,
    MledAdaptation,
    IvectorExtractor,
    ReferenceSpeakers,
    AnchorModelExtractor,
    SpeakerClusterAdaptation,
    RswAdaptation,
    RmpAdaptation,
    PhoneAdaptationEvaluator,
    ForcedAlignmentStep,
    PhoneRecognizer,
    PhoneEigenvoices,
)
