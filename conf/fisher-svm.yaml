description: Fisher vectors of the UBM with NAP, and one linear SVM for each speaker
extends: gmm-svm
vector: fisher
